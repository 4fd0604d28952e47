"""Gemma 4 without experts. Its layers differ in shape, and may share KV and have embeddings of their own."""

from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from creche.engine.errors import StartupError
from creche.engine.models.config import Depth, LayerShape, ModelConfig, Size, Style, convert
from creche.engine.models.families.family import Family, Fields, NotNativeError, Wrapper

Count = Annotated[int, msgspec.Meta(ge=0)]
LOCAL, GLOBAL = "sliding_attention", "full_attention"
ROPES = {
    LOCAL: {"rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@attrs.frozen
class _Own:
    num_hidden_layers: Depth
    layer_types: list[str] | None = None
    hidden_activation: str = "gelu_pytorch_tanh"
    use_bidirectional_attention: str | None = None
    enable_moe_block: bool = False
    rope_parameters: dict[str, dict[str, Any]] | None = None
    per_layer_config: dict[str, dict[str, Any]] | None = None  # by layer; the next two are its older spelling
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Count = 262144

    @property
    def kinds(self) -> list[str]:
        """The last layer is global, whatever the config says."""
        usual = [LOCAL if (index + 1) % 6 else GLOBAL for index in range(self.num_hidden_layers)]
        return [*(self.layer_types or usual)[:-1], GLOBAL]


@attrs.frozen
class _Heads:
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


def _restate(fields: Fields, path: Path) -> Fields:
    own = convert(fields, _Own, path)
    if own.use_bidirectional_attention == "all":
        raise NotNativeError("its attention is not causal")
    if own.enable_moe_block:
        raise NotNativeError("it has experts")
    if any(layer.keys() - attrs.fields_dict(_Heads) for layer in (own.per_layer_config or {}).values()):
        raise NotNativeError("its layers differ in more than their heads")
    return {
        "hidden_act": own.hidden_activation,
        "layer_types": own.kinds,
        "rope_parameters": ROPES | (own.rope_parameters or {}),
        "per_layer_config": None,
        "num_experts": 0,  # it says null
    }


def _refine(config: ModelConfig, fields: Fields, path: Path) -> ModelConfig:
    own = convert(fields, _Own, path)
    if own.hidden_size_per_layer_input and own.vocab_size_per_layer_input != config.vocab_size:
        raise NotNativeError("its layers' embeddings have another vocabulary")
    shapes: list[LayerShape] = []
    for index, usual in enumerate(config.shapes):
        shapes.append(_shape(usual, own, index, shapes, path))
    size = own.hidden_size_per_layer_input or 0
    return attrs.evolve(config, layer_shapes=tuple(shapes), layer_input_size=size, attention_scale=1.0)


def _shape(usual: LayerShape, own: _Own, index: int, earlier: list[LayerShape], path: Path) -> LayerShape:
    kinds, num_with_kv = own.kinds, own.num_hidden_layers - own.num_kv_shared_layers
    if index < num_with_kv:
        heads = _heads(own, index, path)
        return attrs.evolve(
            usual,
            head_dim=heads.head_dim or usual.head_dim,
            num_kv_heads=heads.num_key_value_heads or usual.num_kv_heads,
            keys_as_values=own.attention_k_eq_v and kinds[index] == GLOBAL,
        )
    if not (alike := [other for other in range(num_with_kv) if kinds[other] == kinds[index]]):
        raise StartupError(f"{path} is inconsistent: layer {index} has no layer of its type to share KV with")
    inner = usual.intermediate_size * (2 if own.use_double_wide_mlp else 1)
    return attrs.evolve(earlier[alike[-1]], kv_from=alike[-1], intermediate_size=inner)


def _heads(own: _Own, index: int, path: Path) -> _Heads:
    if own.per_layer_config is not None:
        by_index = {key.lstrip("0") or "0": layer for key, layer in own.per_layer_config.items()}
        return convert(by_index.get(str(index), {}), _Heads, path)
    if own.kinds[index] == LOCAL:
        return _Heads()
    return _Heads(own.global_head_dim, own.num_global_key_value_heads if own.attention_k_eq_v else None)


GEMMA4_TEXT = Family(
    model_type="gemma4_text",
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
    },
    switches=("attention_bias", "final_logit_softcapping"),
    qk_norm=True,
    windows="by layer",
    ropes=("by layer", "proportional"),
    style=Style(
        gate="gelu_tanh", scales_embedding=True, norms_outputs=True, norms_values=True, scales_layers=True
    ),
    restate=_restate,
    refine=_refine,
)

GEMMA4 = Wrapper(model_type="gemma4", defaults={"model_type": "gemma4_text"})
