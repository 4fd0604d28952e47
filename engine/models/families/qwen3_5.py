"""Qwen3.5, with and without experts. Most layers are gated DeltaNets, and the rest gate their attention."""

from pathlib import Path
from typing import Literal

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import Depth, LayerShape, ModelConfig, Recurrence, Size, Style, convert
from creche.engine.models.families.family import ExpertNames, Family, Fields, NotNativeError, Wrapper


@attrs.frozen
class _Own:
    num_hidden_layers: Depth
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4  # the older spelling of that
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    attn_output_gate: bool = True
    output_gate_type: str = "silu"

    def attends(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval == 0
        return self.layer_types[index] == "full_attention"


def _refine(config: ModelConfig, fields: Fields, path: Path) -> ModelConfig:
    own = convert(fields, _Own, path)
    if not own.attn_output_gate or own.output_gate_type not in ("silu", "swish"):
        raise NotNativeError("its attn_output_gate or output_gate_type is not Qwen3.5's")
    if own.layer_types is not None and len(own.layer_types) < config.num_layers:
        raise StartupError(f"{path} is inconsistent: layer_types needs an entry for each layer")
    attention = attrs.evolve(config.shapes[0], gates_output=True)
    delta_net = LayerShape(
        num_heads=own.linear_num_value_heads,
        num_kv_heads=own.linear_num_key_heads,
        head_dim=own.linear_key_head_dim,
        intermediate_size=config.intermediate_size,
        recurrence=Recurrence(own.linear_value_head_dim, own.linear_conv_kernel_dim),
    )
    shapes = tuple(attention if own.attends(index) else delta_net for index in range(config.num_layers))
    ropes = tuple(None if shape.recurrence else config.rope for shape in shapes)
    mixture = config.mixture and attrs.evolve(config.mixture, normalize=True, has_shared=True)
    return attrs.evolve(config, layer_shapes=shapes, layer_ropes=ropes, mixture=mixture)


_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}

QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    defaults={**_DEFAULTS, "num_key_value_heads": 4},
    switches=("attention_bias",),
    qk_norm=True,
    ropes=("partial",),  # its mrope is plain rope for text, whose three kinds of position are all the same
    style=Style(norms_from_one=True),
    refine=_refine,
)

QWEN3_5_MOE_TEXT = attrs.evolve(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    defaults={
        **_DEFAULTS,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    switches=("attention_bias", "moe_intermediate_size"),
    experts=ExpertNames(),
    restate=lambda fields, path: {"intermediate_size": fields["shared_expert_intermediate_size"]},
)

QWEN3_5 = Wrapper(model_type="qwen3_5", defaults={"model_type": "qwen3_5_text"})
QWEN3_5_MOE = Wrapper(model_type="qwen3_5_moe", defaults={"model_type": "qwen3_5_moe_text"})
