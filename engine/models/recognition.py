"""From config.json to a ModelConfig: for our decoder if it is of a known family, and else for transformers."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from creche.engine.errors import StartupError
from creche.engine.models.config import Depth, Mixture, ModelConfig, Positive, QuantFormat, Rope, Size, convert
from creche.engine.models.context import context_length
from creche.engine.models.families import ENCODERS, FAMILIES, SWITCHES, WRAPPERS
from creche.engine.models.families.family import Family, NotNativeError
from creche.engine.models.overrides import read_config_fields, read_text_fields
from creche.engine.models.pooling.encoders import is_encoder, read_encoder_config
from creche.engine.models.pooling.flags import choose_task
from creche.engine.models.pooling.poolers import with_pooler
from creche.engine.models.quantization.formats import read_quant_format
from creche.engine.options import Options

log = logging.getLogger(__name__)

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
FOREIGN_ROPE_TYPES = ("dynamic", "longrope", "proportional")
GATES = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}  # by config.json's names for them


@attrs.frozen
class _Fields:
    """config.json, with Llama's defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str | None = None  # transformers 5's name for the next
    torch_dtype: str | None = None
    rope_parameters: dict[str, Any] | None = None  # transformers 5 merges the next three into this
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    num_local_experts: Size | None = None  # another name for the next
    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    no_rope_layers: list[int] | None = None  # 0 for a layer without rope
    query_pre_attn_scalar: Positive | None = None
    final_logit_softcapping: Positive | None = None
    per_layer_config: Any = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def read_model_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, options: Options | None = None
) -> ModelConfig:
    options, path = options or Options(), folder / "config.json"
    fields = read_config_fields(folder, overrides)
    if fields.get("is_causal") is False:
        raise StartupError(f"{path} says that its attention is not causal: use a model that generates text")
    quant_format = read_quant_format(fields, path, options.quantization)
    wrapper = WRAPPERS.get(str(fields.get("model_type")))
    text_fields = read_text_fields(folder, overrides, wrapper) if wrapper else fields
    outside: dict[str, Any] = {"quant_format": quant_format, "wrapper": wrapper and wrapper.model_type}
    if task := choose_task(folder, fields, options):
        body = attrs.evolve(_pooling_body(text_fields, path, options, quant_format), **outside)
        return with_pooler(body, task, folder, fields, options)
    if options.pooler_config:
        log.warning("--pooler-config has no effect on a model that generates. To pool, give --runner pooling")
    reason = "--model-impl transformers was given"
    if options.model_impl != "transformers":
        try:
            config = _native(text_fields, path, options)
        except NotNativeError as error:
            if options.model_impl != "auto":
                raise StartupError(f"{error}: try --model-impl transformers") from None
            reason = str(error)
        else:
            if options.trust_remote_code and "AutoModelForCausalLM" in (fields.get("auto_map") or {}):
                log.warning(
                    "The checkpoint has code of its own, but runs as a plain %s model. "
                    "To run that code, give --model-impl transformers",
                    config.model_type,
                )
            return attrs.evolve(config, **outside)
    if quant_format:
        raise StartupError(
            f"{quant_format.name} weights run only on creche's decoder, but {reason}: use 16-bit weights"
        )

    from creche.engine.models.transformers.config import read_foreign_config  # takes seconds to import

    return read_foreign_config(folder, fields, options)


def _pooling_body(
    fields: Mapping[str, Any], path: Path, options: Options, quant_format: QuantFormat | None
) -> ModelConfig:
    if options.model_impl == "transformers":
        raise StartupError("a model on its code in transformers cannot pool: leave out --model-impl")
    if is_encoder(fields):
        if quant_format:
            raise StartupError(
                f"{quant_format.name} encoders are not supported: use 16-bit weights, with --quantization int8"
            )
        return read_encoder_config(fields, path)
    try:
        return _native(fields, path, options)
    except NotNativeError as error:
        raise StartupError(
            f"creche cannot embed or score with this model, since {error}: "
            f"use one of those decoders, or an encoder among {', '.join(ENCODERS)}"
        ) from None


def _native(fields: Mapping[str, Any], path: Path, options: Options) -> ModelConfig:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise StartupError(f"{path} names no model_type: give a checkpoint in transformers' format")
    if (family := FAMILIES.get(model_type)) is None:
        raise NotNativeError(f"model type {model_type!r} is not among {', '.join(FAMILIES)}")
    heeded = {name: value for name, value in fields.items() if name in family.switches or name not in SWITCHES}
    stated = {**family.defaults, **heeded}
    raw = convert({**stated, **family.restate(stated, path)}, _Fields, path)
    if GATES.get(raw.hidden_act) != family.style.gate:
        raise NotNativeError(f"its activation is {raw.hidden_act}, not {family.style.gate}")
    if raw.per_layer_config:
        raise NotNativeError("its layers have configs of their own")

    ropes = _ropes_by_type(raw, family, path)
    rope = ropes["full_attention"]
    lengths = {**fields, "max_position_embeddings": raw.max_position_embeddings}
    context = context_length(lengths, [attrs.asdict(rope)])
    if rope.rope_type == "longrope":
        rope, context = _settle_longrope(rope, raw, context, options.max_model_len)
    config = ModelConfig(
        vocab_size=raw.vocab_size,
        hidden_size=raw.hidden_size,
        intermediate_size=raw.intermediate_size,
        num_layers=raw.num_hidden_layers,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_key_value_heads or raw.num_attention_heads,
        head_dim=raw.head_size,
        context_length=context,
        norm_eps=raw.rms_norm_eps,
        tied_embeddings=raw.tie_word_embeddings,
        rope=rope,
        model_type=model_type,
        dtype=raw.dtype or raw.torch_dtype or "float32",
        biases=family.biases + ("qkv", "output") * raw.attention_bias + ("mlp",) * raw.mlp_bias,
        qk_norm=family.qk_norm,
        windows=_windows(raw, family, path),
        mixture=_mixture(raw, path) if family.experts else None,
        style=family.style,
        layer_ropes=_layer_ropes(raw, ropes, path),
        attention_scale=raw.query_pre_attn_scalar and raw.query_pre_attn_scalar**-0.5,
        logit_cap=raw.final_logit_softcapping or 0.0,
    )
    config = family.refine(config, stated, path)
    if any(s.num_heads % s.num_kv_heads or s.head_dim % 2 or not s.head_dim for s in config.shapes):
        raise StartupError(f"{path} is inconsistent: KV heads must divide heads, and head_dim must be even")
    return config


def _ropes_by_type(raw: _Fields, family: Family, path: Path) -> dict[str, Rope]:
    if "by layer" not in family.ropes:
        return {"full_attention": _rope(raw, family, path)}
    return {
        kind: _rope(attrs.evolve(raw, rope_parameters=given, rope_scaling=None), family, path)
        for kind, given in (raw.rope_parameters or {}).items()
    }


def _layer_ropes(raw: _Fields, ropes: Mapping[str, Rope], path: Path) -> tuple[Rope | None, ...]:
    if len(ropes) > 1:
        return tuple(ropes[kind] for kind in _layer_types(raw, path))
    if (turns := raw.no_rope_layers) is None:
        return ()
    if len(turns) < raw.num_hidden_layers:
        raise StartupError(f"{path} is inconsistent: no_rope_layers needs an entry for each layer")
    return tuple(ropes["full_attention"] if turn else None for turn in turns[: raw.num_hidden_layers])


def _settle_longrope(rope: Rope, raw: _Fields, short_context: int, asked: int | None) -> tuple[Rope, int]:
    """The rope with one of its two sets of factors, and the context that goes with that.

    transformers changes sets when a batch outgrows the short context. Keys could then not be cached or shared,
    so, as in vLLM, --max-model-len picks one set for every position of every request.
    """
    num_pairs = rope.num_dims(raw.head_size) // 2
    if {len(rope.short_factor or ()), len(rope.long_factor or ())} != {num_pairs}:
        raise NotNativeError(f"its longrope does not have {num_pairs} short and long factors")
    if (asked or 0) > short_context:
        return attrs.evolve(rope, short_factor=None), raw.max_position_embeddings
    return attrs.evolve(rope, long_factor=None), short_context


def _rope(raw: _Fields, family: Family, path: Path) -> Rope:
    newer = raw.rope_parameters or {}
    given = raw.rope_scaling or newer  # as in transformers, so that adding YaRN the old way still works
    if any(isinstance(value, dict) for value in given.values()):
        raise NotNativeError("it has a rope for each type of layer")
    # A null is an absent field, except that transformers takes a null `truncate` as false.
    present = {name: value for name, value in given.items() if value is not None or name == "truncate"}
    rope = convert({"rope_theta": newer.get("rope_theta"), **present}, Rope, path)
    kind = rope.rope_type or rope.type or "default"
    if kind in FOREIGN_ROPE_TYPES and kind not in family.ropes:
        raise NotNativeError(f"its rope type is {kind!r}")
    if kind not in ROPE_TYPES + FOREIGN_ROPE_TYPES:
        raise StartupError(
            f"rope type {kind!r} is not supported: use one of {', '.join(ROPE_TYPES + FOREIGN_ROPE_TYPES)}"
        )
    share = rope.partial_rotary_factor or raw.partial_rotary_factor or 1
    rope = attrs.evolve(rope, partial_rotary_factor=None if share == 1 else share)
    if (
        share != 1
        and kind != "proportional"
        and not ("partial" in family.ropes and rope.num_dims(raw.head_size) in range(2, raw.head_size, 2))
    ):
        raise NotNativeError("its rope turns only a part of each head")
    # In transformers, a length beside the rope's parameters wins over one among them.
    original = (
        raw.original_max_position_embeddings
        or rope.original_max_position_embeddings
        or raw.max_position_embeddings
    )
    if kind in ("yarn", "longrope") and "factor" not in present:
        rope = attrs.evolve(rope, factor=raw.max_position_embeddings / original)
    theta = rope.rope_theta or raw.rope_theta
    return attrs.evolve(
        rope, rope_type=kind, type=None, rope_theta=theta, original_max_position_embeddings=original
    )


def _windows(raw: _Fields, family: Family, path: Path) -> tuple[int, ...]:
    if family.windows == "none" or not (raw.sliding_window and raw.use_sliding_window):
        return ()
    first = raw.max_window_layers if family.windows == "by layer" else 0
    slides = [index >= first for index in range(raw.num_hidden_layers)]
    if raw.layer_types and (family.windows == "by layer" or not family.experts):
        slides = [kind == "sliding_attention" for kind in _layer_types(raw, path)]
    return tuple(raw.sliding_window * slide for slide in slides)


def _layer_types(raw: _Fields, path: Path) -> list[str]:
    kinds = raw.layer_types or []
    if len(kinds) < raw.num_hidden_layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise StartupError(
            f"{path} is inconsistent: layer_types needs full or sliding attention for each layer"
        )
    return kinds[: raw.num_hidden_layers]


def _mixture(raw: _Fields, path: Path) -> Mixture | None:
    count = raw.num_local_experts or raw.num_experts
    if 0 < count < raw.num_experts_per_tok:
        raise StartupError(f"{path} is inconsistent: num_experts_per_tok is more than its {count} experts")
    sparse = range(raw.decoder_sparse_step - 1, raw.num_hidden_layers, raw.decoder_sparse_step)
    layers = tuple(index for index in sparse if index not in (raw.mlp_only_layers or ()))
    size = raw.moe_intermediate_size or raw.intermediate_size
    num_active, normalize = raw.num_experts_per_tok, raw.norm_topk_prob
    return Mixture(count, num_active, size=size, normalize=normalize, layers=layers) if count else None
