"""The families that the decoder runs: how each differs from Llama, and what its config.json may leave out."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs


@attrs.frozen
class ExpertNames:
    block: str = "mlp"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@attrs.frozen
class Family:
    defaults: Mapping[str, Any] = attrs.Factory(dict)
    biases: tuple[str, ...] = ()  # that it always has
    switches: tuple[str, ...] = ()  # the optional fields of config.json that it heeds
    qk_norm: bool = False
    windows: Literal["none", "every layer", "by layer"] = "none"
    experts: ExpertNames | None = None


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}

FAMILIES = {
    "llama": Family(switches=("attention_bias", "mlp_bias")),
    "mistral": Family(_MISTRAL | {"sliding_window": 4096}, windows="every layer"),
    "mixtral": Family(
        _MISTRAL
        | {
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
        },
        windows="every layer",
        experts=ExpertNames("block_sparse_moe", ("w1", "w3", "w2")),
    ),
    "qwen2": Family(_QWEN, biases=("qkv",), switches=("use_sliding_window",), windows="by layer"),
    "qwen3": Family(
        _QWEN | {"head_dim": 128},
        switches=("attention_bias", "use_sliding_window"),
        qk_norm=True,
        windows="by layer",
    ),
    "qwen3_moe": Family(
        _QWEN
        | {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        switches=("attention_bias", "use_sliding_window", "norm_topk_prob"),
        qk_norm=True,
        windows="every layer",
        experts=ExpertNames(),
    ),
}
SWITCHES = {switch for family in FAMILIES.values() for switch in family.switches}
