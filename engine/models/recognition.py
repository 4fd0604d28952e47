"""From config.json to a ModelConfig: for our decoder if it is of a known family, and else for transformers."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from creche.engine.errors import StartupError
from creche.engine.models.config import Mixture, ModelConfig, Positive, QuantFormat, Rope, Size, convert
from creche.engine.models.context import context_length
from creche.engine.models.families import ENCODERS, FAMILIES, SWITCHES
from creche.engine.models.families.family import Family
from creche.engine.models.overrides import read_config_fields
from creche.engine.models.pooling.encoders import is_encoder, read_encoder_config
from creche.engine.models.pooling.flags import choose_task
from creche.engine.models.pooling.poolers import with_pooler
from creche.engine.models.quantization.formats import read_quant_format
from creche.engine.options import Options

log = logging.getLogger(__name__)

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
FOREIGN_ROPE_TYPES = ("dynamic", "longrope", "proportional")


class _NotNativeError(StartupError):
    """Our decoder lacks something that transformers may have."""


@attrs.frozen
class _Fields:
    """config.json, with Llama's defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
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


def read_model_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, options: Options | None = None
) -> ModelConfig:
    options, path = options or Options(), folder / "config.json"
    fields = read_config_fields(folder, overrides)
    if fields.get("is_causal") is False:
        raise StartupError(f"{path} says that its attention is not causal: use a model that generates text")
    quant_format = read_quant_format(fields, path, options.quantization)
    if task := choose_task(folder, fields, options):
        return with_pooler(_pooling_body(fields, path, options, quant_format), task, folder, fields, options)
    if options.pooler_config:
        log.warning("--pooler-config has no effect on a model that generates. To pool, give --runner pooling")
    reason = "--model-impl transformers was given"
    if options.model_impl != "transformers":
        try:
            config = _native(fields, path)
        except _NotNativeError as error:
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
            return attrs.evolve(config, quant_format=quant_format)
    if quant_format:
        raise StartupError(f"4-bit checkpoints run only on creche's decoder, but {reason}: use 16-bit weights")

    from creche.engine.models.transformers.config import read_foreign_config  # takes seconds to import

    return read_foreign_config(folder, fields, options)


def _pooling_body(
    fields: Mapping[str, Any], path: Path, options: Options, quant_format: QuantFormat | None
) -> ModelConfig:
    if options.model_impl == "transformers":
        raise StartupError("a model on its code in transformers cannot pool: leave out --model-impl")
    if is_encoder(fields):
        if quant_format:
            raise StartupError("4-bit encoders are not supported: use 16-bit weights, with --quantization int8")
        return read_encoder_config(fields, path)
    try:
        return attrs.evolve(_native(fields, path), quant_format=quant_format)
    except _NotNativeError as error:
        raise StartupError(
            f"creche cannot embed or score with this model, since {error}: "
            f"use one of those decoders, or an encoder among {', '.join(ENCODERS)}"
        ) from None


def _native(fields: Mapping[str, Any], path: Path) -> ModelConfig:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise StartupError(f"{path} names no model_type: give a checkpoint in transformers' format")
    if (family := FAMILIES.get(model_type)) is None:
        raise _NotNativeError(f"model type {model_type!r} is not among {', '.join(FAMILIES)}")
    heeded = {name: value for name, value in fields.items() if name in family.switches or name not in SWITCHES}
    raw = convert({**family.defaults, **heeded}, _Fields, path)
    if raw.hidden_act not in ("silu", "swish"):
        raise _NotNativeError(f"its activation is {raw.hidden_act}, not silu")
    if fields.get("per_layer_config"):
        raise _NotNativeError("its layers have configs of their own")

    rope = _rope(raw, path)
    lengths = {**fields, "max_position_embeddings": raw.max_position_embeddings}
    config = ModelConfig(
        vocab_size=raw.vocab_size,
        hidden_size=raw.hidden_size,
        intermediate_size=raw.intermediate_size,
        num_layers=raw.num_hidden_layers,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_key_value_heads or raw.num_attention_heads,
        head_dim=raw.head_dim or raw.hidden_size // raw.num_attention_heads,
        context_length=context_length(lengths, [attrs.asdict(rope)]),
        norm_eps=raw.rms_norm_eps,
        tied_embeddings=raw.tie_word_embeddings,
        rope=rope,
        model_type=model_type,
        dtype=raw.dtype or raw.torch_dtype or "float32",
        biases=family.biases + ("qkv", "output") * raw.attention_bias + ("mlp",) * raw.mlp_bias,
        qk_norm=family.qk_norm,
        windows=_windows(raw, family, path),
        mixture=_mixture(raw, path) if family.experts else None,
    )
    if config.num_heads % config.num_kv_heads or config.head_dim % 2 or not config.head_dim:
        raise StartupError(f"{path} is inconsistent: KV heads must divide heads, and head_dim must be even")
    return config


def _rope(raw: _Fields, path: Path) -> Rope:
    newer = raw.rope_parameters or {}
    given = raw.rope_scaling or newer  # as in transformers, so that adding YaRN the old way still works
    if any(isinstance(value, dict) for value in given.values()):
        raise _NotNativeError("it has a rope for each type of layer")
    # A null is an absent field, except that transformers takes a null `truncate` as false.
    present = {name: value for name, value in given.items() if value is not None or name == "truncate"}
    rope = convert({"rope_theta": newer.get("rope_theta"), **present}, Rope, path)
    kind = rope.rope_type or rope.type or "default"
    if kind in FOREIGN_ROPE_TYPES:
        raise _NotNativeError(f"its rope type is {kind!r}")
    if kind not in ROPE_TYPES:
        raise StartupError(
            f"rope type {kind!r} is not supported: use one of {', '.join(ROPE_TYPES + FOREIGN_ROPE_TYPES)}"
        )
    if (rope.partial_rotary_factor or raw.partial_rotary_factor or 1) != 1:
        raise _NotNativeError("its rope turns only a part of each head")
    # In transformers, a length beside the rope's parameters wins over one among them.
    original = (
        raw.original_max_position_embeddings
        or rope.original_max_position_embeddings
        or raw.max_position_embeddings
    )
    if kind == "yarn" and "factor" not in present:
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
    if raw.layer_types and not family.experts:
        if len(raw.layer_types) < len(slides) or set(raw.layer_types) - {"full_attention", "sliding_attention"}:
            raise StartupError(
                f"{path} is inconsistent: layer_types needs full or sliding attention for each layer"
            )
        slides = [kind == "sliding_attention" for kind in raw.layer_types[: len(slides)]]
    return tuple(raw.sliding_window * slide for slide in slides)


def _mixture(raw: _Fields, path: Path) -> Mixture | None:
    count = raw.num_local_experts or raw.num_experts
    if 0 < count < raw.num_experts_per_tok:
        raise StartupError(f"{path} is inconsistent: num_experts_per_tok is more than its {count} experts")
    sparse = range(raw.decoder_sparse_step - 1, raw.num_hidden_layers, raw.decoder_sparse_step)
    layers = tuple(index for index in sparse if index not in (raw.mlp_only_layers or ()))
    size = raw.moe_intermediate_size or raw.intermediate_size
    num_active, normalize = raw.num_experts_per_tok, raw.norm_topk_prob
    return Mixture(count, num_active, size=size, normalize=normalize, layers=layers) if count else None
