"""gpt-oss: experts with biases and a clamped activation, and attention with sinks and alternating windows."""

from pathlib import Path

import attrs

from creche.engine.models.config import Depth, ModelConfig, Positive, Style, convert
from creche.engine.models.families.family import ExpertNames, Family, Fields
from creche.kernels.choice import Clamp

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@attrs.frozen
class _Own:
    num_hidden_layers: Depth
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702


def _restate(fields: Fields, path: Path) -> Fields:
    alternating = ["sliding_attention", "full_attention"] * convert(fields, _Own, path).num_hidden_layers
    return {
        "hidden_act": "silu",  # which transformers does not read
        "layer_types": fields.get("layer_types") or alternating,
        "rope_parameters": fields.get("rope_parameters") or _YARN,
    }


def _refine(config: ModelConfig, fields: Fields, path: Path) -> ModelConfig:
    own = convert(fields, _Own, path)
    clamp = Clamp(own.swiglu_limit, own.swiglu_alpha)
    return attrs.evolve(config, mixture=config.mixture and attrs.evolve(config.mixture, clamp=clamp))


GPT_OSS = Family(
    model_type="gpt_oss",
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    switches=("attention_bias",),
    biases=("mlp", "router"),
    windows="by layer",
    experts=ExpertNames(router="router"),
    style=Style(has_sinks=True),
    restate=_restate,
    refine=_refine,
)
