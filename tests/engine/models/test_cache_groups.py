import attrs
import pytest
from transformers import AutoConfig

import creche
from creche.engine.events import MAX_DRAFT_TOKENS
from creche.engine.machine.sizing import size_up
from creche.engine.models.config import ModelConfig, Rope
from creche.engine.models.recognition import read_model_config
from creche.engine.worker.runner import Runner
from creche.kernels.choice import MAX_REWIND
from support.checkpoints import GEMMA3, load, save_tiny


def gemma(num_layers, num_kv_heads, head_dim, window):
    """Every sixth layer sees everything."""
    windows = tuple(window if (layer + 1) % 6 else 0 for layer in range(num_layers))
    sizes = 1000, 1024, 1024, num_layers, 2 * num_kv_heads, num_kv_heads, head_dim
    return ModelConfig(*sizes, 131072, 1e-6, True, Rope(), dtype="bfloat16", windows=windows)


def kv_bytes(config, length, **options):
    sizing = size_up(config, creche.Options(**options))
    return sizing.paging.most_blocks(length) * sizing.block_bytes


@pytest.mark.parametrize(
    "config",
    [gemma(26, 1, 256, 512), gemma(34, 4, 256, 1024), gemma(48, 8, 256, 1024), gemma(62, 16, 128, 1024)],
    ids=["1B", "4B", "12B", "27B"],
)
def test_gemma_3_takes_under_a_third_at_32000_tokens_and_hardly_more_when_short(config):
    unwindowed = attrs.evolve(config, windows=())
    assert kv_bytes(unwindowed, 32000) == 32000 * config.num_layers * config.num_kv_heads * config.head_dim * 4
    assert kv_bytes(config, 32000) < kv_bytes(unwindowed, 32000) / 3
    assert kv_bytes(config, 160) <= 1.125 * kv_bytes(unwindowed, 160)


def test_a_window_that_no_request_can_pass_needs_no_table_of_its_own():
    config = gemma(26, 1, 256, 512)
    assert size_up(config, creche.Options(max_model_len=512)).cache_groups.spans == ("all",)
    assert size_up(config, creche.Options(max_model_len=513)).cache_groups.spans == ("all", *[512] * 6)


def test_a_recurrent_state_can_go_back_over_the_longest_draft():
    assert MAX_REWIND >= MAX_DRAFT_TOKENS


def test_ranks_that_found_different_room_lay_out_their_tables_alike(tmp_path):
    folder = save_tiny(tmp_path, "gemma3_text", **GEMMA3)
    small, large = (load(folder, num_gpu_blocks_override=count) for count in (10, 100))
    assert small.decoder.max_length < large.decoder.max_length
    assert Runner(small)._tables.planes == Runner(large)._tables.planes


@pytest.mark.parametrize("ranks", [1, 8])
def test_blocks_are_nearly_full_even_where_ranks_outnumber_kv_heads(tmp_path, ranks):
    AutoConfig.for_model("qwen3_5_moe_text", dtype="bfloat16").save_pretrained(tmp_path)
    sizing = size_up(read_model_config(tmp_path), creche.Options(block_size=512, tensor_parallel_size=ranks))
    used = sum(spec.block_bytes(512) for spec in sizing.cache_specs)
    assert sizing.block_bytes * sizing.paging.num_tables < 1.2 * used
