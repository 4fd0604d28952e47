"""Gemma 3, alone or beside its vision tower. Its local layers have a window, and a rope of their own."""

from pathlib import Path
from typing import Any

import attrs

from creche.engine.models.config import Depth, Positive, Size, Style, convert
from creche.engine.models.families.family import Family, Fields, NotNativeError, Wrapper


@attrs.frozen
class _Own:
    num_hidden_layers: Depth
    hidden_activation: str = "gelu_pytorch_tanh"
    use_bidirectional_attention: bool | None = None
    rope_parameters: dict[str, Any] | None = None  # for each type of layer; the rest are the older spelling
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    sliding_window_pattern: Size = 6


def _restate(fields: Fields, path: Path) -> Fields:
    own = convert(fields, _Own, path)
    if own.use_bidirectional_attention:
        raise NotNativeError("its attention is not causal")
    given = {kind: rope or {} for kind, rope in (own.rope_parameters or {}).items()}
    if not all(isinstance(rope, dict) for rope in given.values()):
        raise NotNativeError("its rope_parameters are not by type of layer")
    local = {"rope_theta": own.rope_local_base_freq, **given.get("sliding_attention", {})}
    full = {"rope_theta": own.rope_theta, **given.get("full_attention", {}), **(own.rope_scaling or {})}
    slides = [(index + 1) % own.sliding_window_pattern for index in range(own.num_hidden_layers)]
    kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    return {
        "hidden_act": own.hidden_activation,
        "layer_types": fields.get("layer_types") or kinds,
        "rope_parameters": {"sliding_attention": local, "full_attention": full},
    }


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    defaults={  # the published configs with a vision tower list only what differs from these
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    switches=("attention_bias", "query_pre_attn_scalar", "final_logit_softcapping"),
    qk_norm=True,
    windows="by layer",
    ropes=("by layer",),
    style=Style(gate="gelu_tanh", scales_embedding=True, norms_outputs=True, norms_from_one=True),
    restate=_restate,
)

GEMMA3 = Wrapper(
    model_type="gemma3", defaults={"model_type": "gemma3_text"}, ignored=("final_logit_softcapping",)
)
