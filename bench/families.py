"""How near each family comes to the memory limit with one stream: python bench/families.py [NAME]...

The weights are made up, at a published model's sizes. The largest models have fewer layers, so that they fit.
The limit is the time to read once the weights that a token passes through, and any recurrent state.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import attrs
import trio
from compare import spread
from limits import open_probe
from transformers import AutoConfig

import creche
from creche.engine.machine.sizing import size_up
from creche.engine.models.caches.specs import StateSpec
from creche.engine.models.recognition import read_model_config

NUM_ROUNDS, NUM_TOKENS = 5, 16
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def shape(layers, hidden, inner, heads, kv_heads, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


# What is left out is the default in transformers.
MODELS = {
    "Phi-3-mini": ("phi3", {}),
    "SmolLM3-3B": ("smollm3", {}),
    "Gemma-3-1B": ("gemma3_text", shape(26, 1152, 6912, 4, 1, sliding_window=512)),
    "Gemma-4-E2B": (
        "gemma4_text",
        shape(35, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True)
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        {"num_hidden_layers": 12, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    ),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        shape(24, 1024, 3584, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True),
    ),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {"num_hidden_layers": 4}),
    "Qwen3-4B-FP8": (
        "qwen3",
        shape(36, 2560, 9728, 32, 8, head_dim=128, tie_word_embeddings=True, quantization_config=FP8),
    ),
}


def bytes_for_a_token(config):
    """Of an embedding's table a token reads one line, and of the experts only those that it takes."""
    mixture = config.mixture and attrs.evolve(config.mixture, num_experts=config.mixture.num_active)
    sizing = size_up(attrs.evolve(config, tied_embeddings=True, mixture=mixture), creche.Options())
    tables = 2 * config.vocab_size * config.layer_input_size * config.num_layers
    states = sum(spec.block_bytes(1) for spec in sizing.cache_specs if isinstance(spec, StateSpec))
    return sizing.weight_bytes - tables + states


async def tokens_per_s(engine):
    sampling = creche.Sampling(max_tokens=NUM_TOKENS + 1, temperature=0, ignore_eos=True)
    times = []
    with engine.observe(lambda event: times.append(time.perf_counter()), only=(creche.events.Generated,)):
        await engine.generate(list(range(100, 164)), sampling)
    return NUM_TOKENS / (times[-1] - times[0])


async def measure(name, folder):
    model_type, fields = MODELS[name]
    AutoConfig.for_model(model_type, dtype="bfloat16", **fields).save_pretrained(folder)
    config = read_model_config(folder)
    num_bytes = bytes_for_a_token(config)
    options = {"load_format": "dummy", "tokenizer": TOKENIZER, "speculation": False, "max_model_len": 2048}
    async with creche.open_engine(folder, model_impl="vllm", use_tqdm_on_load=False, **options) as engine:
        await tokens_per_s(engine)
        with open_probe(config, min(num_bytes, 2**31)) as probe:
            rounds = [(probe().bytes_per_s / num_bytes, await tokens_per_s(engine)) for _ in range(NUM_ROUNDS)]
    rate, shares = statistics.median(ours for _, ours in rounds), [ours / limit for limit, ours in rounds]
    print(
        f"| {name} | {config.num_layers} | {num_bytes / 2**30:.2f} | {rate:.1f} | {spread(shares, 2)} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Sizes of | Layers | GiB read for a token | Tokens a second | Share of the limit |")
    print("|---" * 5 + "|")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            trio.run(measure, name, Path(scratch))
