"""Each family, as a tiny random checkpoint saved by transformers, against transformers' own answers."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch

import creche
from creche import events
from creche.engine.text.tokenizer import HubTokenizer
from support.checkpoints import (
    GEMMA3,
    GEMMA4,
    LARGE_GEMMA4,
    PHI,
    SMOLLM,
    edit_config,
    expected_logprobs,
    load,
    logprob_errors,
    save_tiny,
    score,
)
from support.minifloats import pack_fp8, pack_mxfp4, save_gpt_oss
from support.qwen3_5 import DENSE, MOE, save_qwen3_5
from support.simulated import gather, settled, until

STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
WINDOW = {"use_sliding_window": True, "sliding_window": 24}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {
        "sliding_window": 24,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 40},
    "qwen2": WINDOW | {"max_window_layers": 1, "rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False}},
    "qwen3_moe": WINDOW
    | {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "mlp_only_layers": [0]},
    "phi3": PHI,
    "smollm3": SMOLLM | WINDOW | {"attention_bias": True, "mlp_bias": True},
    "gemma3_text": GEMMA3 | {"attention_bias": True},
    "gemma4_text": GEMMA4,
}
SAMPLING = creche.Sampling(max_tokens=150, seed=0, ignore_eos=True, logprobs=2)
TOKENS = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0)).tolist()


def respell(folder):
    """As transformers 4 wrote config.json."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gemma4_text":  # whose rope has had only one spelling
        edit_config(folder, per_layer_config=None, global_head_dim=GEMMA4["global_head_dim"])
        return
    rope = config["rope_parameters"]
    local, rope = rope.get("sliding_attention"), rope.get("full_attention", rope)
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    older = {"rope_theta": theta, "rope_scaling": None if kind == "default" else rope | {"type": kind}}
    older["partial_rotary_factor"] = rope.pop("partial_rotary_factor", None)
    if local:
        older |= {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": 2}
    if config["model_type"] == "qwen3_moe":
        older |= {
            "num_experts": config.get("num_local_experts") or config["num_experts"],
            "num_local_experts": None,
        }
    edit_config(
        folder, rope_parameters=None, layer_types=None, dtype=None, torch_dtype=config["dtype"], **older
    )


async def in_a_crowd(folder, **options):
    """Answers alone, and then with chunking, cache hits and preemption. They end at 300 tokens."""
    prompts = [TOKENS[:100] + TOKENS[100 + 50 * i : 150 + 50 * i] for i in range(3)]
    scoring = creche.Sampling(max_tokens=1, logprobs=0, prompt_logprobs=0)
    options = {"num_gpu_blocks_override": 28, "max_num_batched_tokens": 37, "dtype": "float32"} | options
    seen = []

    async def cut_in():
        """Windows and states do not grow, so only an urgent request is sure to preempt."""
        await until(lambda: len(engine.status().requests) == len(prompts))
        engine.resume()
        await until(lambda: sum(e.num_tokens for e in seen if isinstance(e, events.Generated)) > 100)
        await engine.pause("keep")
        async with engine.stream([1], creche.Sampling(max_tokens=1), priority=-1) as urgent:
            engine.resume()
            await urgent.result()

    async with creche.open_engine(folder, max_num_seqs=3, scheduling_policy="priority", **options) as engine:
        alone = [await engine.generate(p, SAMPLING, cache_salt=str(i)) for i, p in enumerate(prompts)]
        scored = await engine.generate(prompts[0], scoring)
        await engine.pause()  # so that they start together
        with engine.observe(seen.append):
            *crowded, _ = await gather(*(partial(engine.generate, p, SAMPLING) for p in prompts), cut_in)
        await settled(engine)
    assert any(isinstance(event, events.Preempted) for event in seen)
    assert any(isinstance(event, events.Admitted) and event.num_cached_tokens for event in seen)
    return prompts, scored, alone, crowded


def assert_matches_transformers(folder, prompts, scored, results):
    for prompt, result in zip(prompts, results, strict=True):
        expected = expected_logprobs(folder, prompt + list(result.token_ids))[len(prompt) - 1 : -1]
        ours = torch.tensor([[entry.logprob, *(value for _, value in entry.top)] for entry in result.logprobs])
        theirs = torch.cat([expected[range(150), result.token_ids][:, None], expected.topk(2).values], dim=1)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert logprob_errors(scored, prompts[0], expected_logprobs(folder, prompts[0])).max() < 1e-3


@pytest.mark.model
@pytest.mark.parametrize("old_spelling", [False, True], ids=["new spelling", "old spelling"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("preloaded")
async def test_a_family_matches_transformers_and_gets_its_solo_answers_in_a_crowd(
    tmp_path, family, old_spelling
):
    folder = save_tiny(tmp_path / "saved", family, **FAMILIES[family])
    served = save_tiny(tmp_path / "served", family, **FAMILIES[family])
    if old_spelling:
        respell(served)
    prompts, scored, alone, crowded = await in_a_crowd(served, model_impl="vllm")
    assert [result.choices for result in crowded] == [result.choices for result in alone]
    assert_matches_transformers(folder, prompts, scored, crowded)


@pytest.mark.model
@pytest.mark.parametrize("family", [DENSE, MOE])
@pytest.mark.usefixtures("preloaded")
async def test_a_family_with_recurrent_layers_does_so_too(tmp_path, family):
    prompts, scored, alone, crowded = await in_a_crowd(save_qwen3_5(tmp_path, family), model_impl="vllm")
    assert [result.choices for result in crowded] == [result.choices for result in alone]
    assert_matches_transformers(tmp_path, prompts, scored, crowded)


@pytest.mark.model
@pytest.mark.parametrize("form", ["mxfp4", "fp8"])
@pytest.mark.usefixtures("preloaded")
async def test_gpt_oss_in_mxfp4_and_a_mixture_in_fp8_do_so_too(tmp_path, form):
    plain, packed = tmp_path / "plain", tmp_path / "packed"
    if form == "mxfp4":
        pack_mxfp4(save_gpt_oss(plain), packed)
    else:
        blocks = {"quant_method": "fp8", "weight_block_size": [16, 16]}
        pack_fp8(save_tiny(plain, "qwen3_moe", **FAMILIES["qwen3_moe"]), packed, (16, 16), blocks)
    prompts, scored, alone, crowded = await in_a_crowd(packed)
    assert [result.choices for result in crowded] == [result.choices for result in alone]
    assert_matches_transformers(plain, prompts, scored, crowded)


@pytest.mark.parametrize(
    "family, settings, changes",
    [
        *((family, settings, {}) for family, settings in FAMILIES.items()),
        (
            "qwen2",
            {},
            {"sliding_window": 8, "max_window_layers": 0, "layer_types": None},
        ),  # but not switched on
        ("qwen2", {}, {"rope_scaling": YARN}),  # added by hand to a config in the new spelling
        ("qwen3_moe", FAMILIES["qwen3_moe"] | {"norm_topk_prob": True, "decoder_sparse_step": 2}, {}),
        ("mixtral", {}, {"rope_parameters": None, "rms_norm_eps": None, "num_local_experts": None}),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}, {"sliding_window": 8}),
        ("phi3", PHI, {"rope_scaling": PHI["rope_parameters"] | {"rope_type": "yarn"}}),  # an early name
        ("phi3", {}, {"rope_parameters": None, "rms_norm_eps": None}),
        ("smollm3", {"num_hidden_layers": 4}, {"no_rope_layers": None, "rope_parameters": None}),
        ("gemma3_text", GEMMA3, {"rope_parameters": None, "query_pre_attn_scalar": None}),
        ("gemma3_text", GEMMA3, {"attn_logit_softcapping": 1.0}),  # which transformers ignores
        ("gemma4_text", LARGE_GEMMA4 | {"attention_bias": True}, {}),
        (
            "gemma4_text",
            LARGE_GEMMA4,
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        (
            "gemma4_text",
            GEMMA4 | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False},
            {"num_kv_shared_layers": 2},
        ),
    ],
)
def test_a_config_means_to_the_reference_back_end_what_it_means_to_transformers(
    tmp_path, family, settings, changes
):
    folder = save_tiny(tmp_path, family, **settings)
    edit_config(folder, **changes)
    expected = expected_logprobs(folder, TOKENS[:90])[range(89), TOKENS[1:90]]
    ours = score(load(folder, kernels="reference", model_impl="vllm"), TOKENS[:90], chunk=50)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_longrope_has_one_set_of_factors_for_every_position_which_the_context_picks(tmp_path):
    folder = save_tiny(tmp_path, "phi3", **PHI | {"original_max_position_embeddings": 64})
    assert load(folder).decoder.max_length == 64
    expected = expected_logprobs(folder, TOKENS[:90])[range(89), TOKENS[1:90]]
    ours = score(load(folder, max_model_len=90), TOKENS[:90], chunk=20)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    with pytest.raises(creche.StartupError, match="the model's context is 2048"):
        load(folder, max_model_len=2049)


def test_yarn_stretches_the_context(tmp_path):
    folder = save_tiny(tmp_path, "qwen2", max_position_embeddings=64)
    assert load(folder).decoder.max_length == 64
    assert load(folder, hf_overrides={"rope_scaling": YARN}).decoder.max_length == 256


@pytest.mark.model
@pytest.mark.parametrize(
    "family, quantization", [("mixtral", "int8"), ("qwen2", "int4"), ("gemma4_text", "int8")]
)
@pytest.mark.usefixtures("preloaded")
async def test_weights_quantized_at_load_get_their_solo_answers_in_a_crowd(tmp_path, family, quantization):
    folder = save_tiny(tmp_path, family, torch.bfloat16, **FAMILIES[family])
    *_, alone, crowded = await in_a_crowd(folder, quantization=quantization, dtype="auto")
    assert [result.choices for result in crowded] == [result.choices for result in alone]


@pytest.mark.model
@pytest.mark.usefixtures("preloaded")
async def test_layers_that_share_their_kv_keep_none_and_are_swapped_with_the_rest(tmp_path):
    folder = save_tiny(tmp_path, "gemma4_text", **GEMMA4)
    assert [(spec.num_kv_heads, spec.head_dim) for spec in load(folder).cache_specs] == [
        (2, 16),
        (2, 32),
        (0, 16),
        (0, 32),
    ]
    *_, alone, crowded = await in_a_crowd(folder, preemption_mode="swap", swap_space=0.01)
    assert [result.choices for result in crowded] == [result.choices for result in alone]


GEMMA = {"head_dim": 16, "sliding_window": 24, "query_pre_attn_scalar": 10}
UNGROUPED = {"num_key_value_heads": ..., "intermediate_size": ...}


@pytest.mark.model
@pytest.mark.usefixtures("preloaded")
async def test_a_model_on_transformers_code_matches_it_in_a_crowd(tmp_path, caplog):
    folder = save_tiny(tmp_path, "gemma2", **GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)
    prompts, scored, _, crowded = await in_a_crowd(folder)
    assert_matches_transformers(folder, prompts, scored, crowded)
    assert "last bits may change with its company" in caplog.text


@pytest.mark.parametrize(
    "model_type, settings, options",
    [
        ("gpt2", UNGROUPED | {"scale_attn_by_inverse_layer_idx": True}, {}),
        ("gemma", {"head_dim": 16, "dtype": torch.bfloat16}, {"dtype": "float32"}),
        ("gemma3_text", GEMMA3 | {"hidden_activation": "relu"}, {}),
        ("phi3", {"sliding_window": 24, "hidden_act": "gelu"}, {"kernels": "reference"}),
        ("smollm3", SMOLLM | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}),
        ("gpt_neox", {"num_key_value_heads": ..., "hidden_size": 96}, {}),
        ("llama", {"hidden_act": "gelu"}, {}),
        ("mixtral", FAMILIES["mixtral"], {"model_impl": "transformers"}),
    ],
)
def test_other_architectures_match_transformers(tmp_path, model_type, settings, options):
    folder = save_tiny(tmp_path, model_type, **settings)
    model = load(folder, **options)
    assert model.decoder.config.foreign
    expected = expected_logprobs(folder, TOKENS[:90])[range(89), TOKENS[1:90]]
    torch.testing.assert_close(score(model, TOKENS[:90], chunk=50), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_every_family_has_the_same_tokenizer_in_a_server_that_hides_torch(tmp_path):
    script = (
        "import sys; from creche.cli.process import _hide_torch; _hide_torch()\n"
        "from creche.engine.text.tokenizer import HubTokenizer\n"
        "print([HubTokenizer(f).encode('Caf\\xe9 12345!', add_special_tokens=True) for f in sys.argv[1:]])"
    )
    folders = [save_tiny(tmp_path / family, family) for family in FAMILIES]
    expected = [HubTokenizer(folder).encode("Caf\xe9 12345!", add_special_tokens=True) for folder in folders]
    done = subprocess.run([sys.executable, "-P", "-c", script, *folders], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", f"{expected}\n")
