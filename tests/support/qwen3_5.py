"""Tiny random checkpoints of Qwen3.5, with the switches and tensor names of the published ones."""

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support.checkpoints import edit_tensors, save_random, save_tiny, tiny_config

DENSE, MOE = "qwen3_5_text", "qwen3_5_moe_text"
TEXT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "attn_output_gate": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "initializer_range": 0.1,
}
EXPERTS = {
    "intermediate_size": ...,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 44,
}
SETTINGS = {DENSE: TEXT | {"tie_word_embeddings": True}, MOE: TEXT | EXPERTS}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}


def save_qwen3_5(folder, model_type=DENSE, dtype=torch.float32, **overrides):
    return _with_memory(save_tiny(folder, model_type, dtype, **SETTINGS[model_type] | overrides))


def save_qwen3_5_with_tower(folder, model_type=DENSE):
    """As published: beside a vision tower and a head for speculation."""
    text = tiny_config(model_type, **SETTINGS[model_type])
    config = AutoConfig.for_model(
        model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=TOWER | {"out_hidden_size": text.hidden_size},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    save_random(folder, config, AutoModelForImageTextToText)
    edit_tensors(
        folder, **{"mtp.fc.weight": torch.ones(2, 4), "mtp.layers.0.input_layernorm.weight": torch.ones(2)}
    )
    return _with_memory(folder)


def _with_memory(folder):
    """At random, every head forgets within a few tokens, and a wrong state would not show. Make some slow."""
    rates = {name: t for name, t in load_file(folder / "model.safetensors").items() if name.endswith("A_log")}
    edit_tensors(folder, **{name: torch.linspace(-6, 1, len(t)) for name, t in rates.items()})
    return folder
