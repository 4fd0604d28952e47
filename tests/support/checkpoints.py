"""Tiny random checkpoints, saved by transformers, and transformers' own answers."""

import json
from copy import deepcopy

import attrs
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import creche
from creche.engine.device.protocol import Fill, Opening, Recipe
from creche.engine.models.caches.specs import fit_block_size
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.worker.backlog import ReadyRow
from creche.engine.worker.messages import Assignment
from creche.engine.worker.model import load_model
from creche.engine.worker.runner import Runner

# The switches of Phi-4-mini, SmolLM3-3B and Gemma 3 4B, at sizes where each shows within 100 tokens.
PHI = {
    "hidden_size": 96,
    "tie_word_embeddings": True,
    "sliding_window": 40,
    "max_position_embeddings": 2048,
    "original_max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.0, 2.0, 4.0, 9.0, 20.0, 40.0],
    },
}
SMOLLM = {"num_hidden_layers": 3, "no_rope_layer_interval": 2}
GEMMA3 = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "query_pre_attn_scalar": 10,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    },
}
# Those of Gemma 4 E2B, and of 31B, which has no shared KV or layers' embeddings but takes keys as values.
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "final_logit_softcapping": 5.0,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 263,
    "hidden_size_per_layer_input": 10,
}
LARGE_GEMMA4 = GEMMA4 | {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}


def save_tiny_llama(folder, dtype=torch.float32, shard_size="1GB", **overrides):
    return save_tiny(folder, "llama", dtype, shard_size, **overrides)


def save_tiny(folder, model_type, dtype=torch.float32, shard_size="1GB", **overrides):
    return save_random(folder, tiny_config(model_type, **overrides), AutoModelForCausalLM, dtype, shard_size)


def tiny_config(model_type, **overrides):
    """Its vocabulary is padded: the tokenizer has 257 tokens."""
    sizes = {"vocab_size": 263, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokens = {"eos_token_id": 256, "bos_token_id": 1, "pad_token_id": None}
    settings = sizes | heads | tokens | {"initializer_range": 0.2} | overrides
    return AutoConfig.for_model(model_type, **{k: deepcopy(v) for k, v in settings.items() if v is not ...})


def save_random(folder, config, kind, dtype=torch.float32, shard_size="1GB"):
    torch.manual_seed(0)
    model = kind.from_config(config)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if "layer_scalar" in name]
    for name, parameter in [*model.named_parameters(), *scalars]:
        if "norm" in name or "layer_scalar" in name:
            parameter.data.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            parameter.data.normal_(0, 0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    return folder


def pack_awq(folder, group_size):
    """Rewrite a checkpoint's projections in AWQ's format, by plain rounding."""

    def words(values):
        eights = values.int().unflatten(1, (-1, 8))
        return sum(eights[..., column] << 4 * place for column, place in enumerate([0, 4, 1, 5, 2, 6, 3, 7]))

    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            groups = weight.float().T.unflatten(0, (-1, group_size))
            scales = ((groups.amax(1) - groups.amin(1)) / 15).half()
            zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
            levels = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).flatten(0, 1)
            parts = {"weight": None, "qweight": words(levels), "qzeros": words(zeros), "scales": scales}
            edit_tensors(folder, **{name.replace("weight", suffix): part for suffix, part in parts.items()})
    awq = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True, "group_size": group_size}
    edit_config(folder, quantization_config=awq)
    return folder


def fuse_experts(folder):
    """Save it again under the names that transformers has in memory."""
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder / "fused", save_original_format=False)
    (folder / "fused/model.safetensors").replace(folder / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(folder / "model.safetensors"))
    return folder


def edit_config(folder, **changes):
    """None removes a field."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in changes or v is not None})
    )


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items() if t is not None},
        folder / "model.safetensors",
    )


def load(folder, rank=0, **options):
    """In this process."""
    options = creche.Options(**options)
    checkpoint = find_checkpoint(str(folder), options)
    options = attrs.evolve(options, block_size=fit_block_size(checkpoint.config, options.block_size))
    return load_model(
        Assignment(checkpoint.config, tuple(map(str, checkpoint.files)), options, None, rank=rank)
    )


def fill(runner, slot, adapter):
    for index, piece in enumerate(adapter.pieces):
        runner.transfer(Fill(slot, index, piece)).synchronize()
    return slot


def blocks_for(model, num_tokens):
    return range(-(-num_tokens // model.options.block_size) * len(model.cache_groups.spans))


def score(model, token_ids, chunk=1000, adapter=None):
    """The logprob of each token but the first, from a model loaded in this process."""
    runner, blocks = Runner(model), blocks_for(model, len(token_ids))
    opening = Opening(0, tuple(token_ids), Recipe(max_length=10**6, prompt_logprobs=0), (1, len(token_ids)))
    if adapter:
        opening = attrs.evolve(opening, adapter_slot=fill(runner, 1, adapter))
    rows = [
        ReadyRow(
            opening=opening, start=at, token_ids=token_ids[at : at + chunk], block_table=blocks, samples=False
        )
        for at in range(0, len(token_ids), chunk)
    ]
    results = [runner.run([row])[0] for row in rows]
    return torch.tensor([entry.logprob for result in results for entry in result.prompt_logprobs])


def expected_logits(model, token_ids, kind=AutoModelForCausalLM, **keywords):
    """[tokens, vocabulary], in fp32."""
    with torch.no_grad():
        reference = kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager", **keywords)
        return reference(torch.tensor([token_ids])).logits[0]


def expected_logprobs(model, token_ids, **keywords):
    return expected_logits(model, token_ids, **keywords).log_softmax(-1)


def assert_scores_like(model, folder, **keywords):
    """`model`, loaded in this process, gives the logprobs that transformers gives for `folder`."""
    token_ids = list(range(3, 250, 7))
    expected = expected_logprobs(folder, token_ids, **keywords)[range(len(token_ids) - 1), token_ids[1:]]
    torch.testing.assert_close(score(model, token_ids), expected, atol=1e-3, rtol=0)


def logprob_errors(result, prompt, expected):
    """How far each of the result's logprobs is from transformers', over the prompt and the answer."""
    entries = [*result.prompt_logprobs[1:], *result.logprobs]
    assert [entry.token_id for entry in entries] == [*prompt[1:], *result.token_ids]
    return torch.tensor([abs(e.logprob - float(expected[i, e.token_id])) for i, e in enumerate(entries)])
