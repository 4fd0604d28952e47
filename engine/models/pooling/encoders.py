"""An encoder's config, and the names and shapes of its matrices."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from creche.engine.errors import StartupError
from creche.engine.models.config import Encoding, ModelConfig, Rope, Size, convert
from creche.engine.models.families import ENCODERS
from creche.engine.models.native.layout import Projection
from creche.engine.models.native.sharding import Shard
from creche.kernels.choice import Activation

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@attrs.frozen
class _Fields:
    """config.json, with BERT's defaults."""

    model_type: str
    vocab_size: Size
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)] = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = 1  # RoBERTa's, since only it counts from there
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


@attrs.frozen
class EncoderLayerLayout:
    name: str
    qkv: tuple[Projection, ...]
    output: Projection
    up: Projection
    down: Projection


def is_encoder(fields: Mapping[str, Any]) -> bool:
    return str(fields.get("model_type")) in ENCODERS and not fields.get("is_decoder")


def read_encoder_config(fields: Mapping[str, Any], path: Path) -> ModelConfig:
    raw = convert(fields, _Fields, path)
    if raw.position_embedding_type not in (None, "absolute"):
        raise StartupError(
            f"{path} has position_embedding_type {raw.position_embedding_type!r}: "
            "use an encoder with absolute positions"
        )
    if raw.hidden_act not in ACTIVATIONS:
        raise StartupError(f"{path} has hidden_act {raw.hidden_act!r}: use one of {', '.join(ACTIVATIONS)}")
    if raw.hidden_size % raw.num_attention_heads:
        raise StartupError(f"{path} is inconsistent: the number of heads must divide hidden_size")
    counts_from_padding = ENCODERS[raw.model_type].counts_from_padding
    encoding = Encoding(
        activation=ACTIVATIONS[raw.hidden_act],
        num_types=raw.type_vocab_size,
        num_positions=raw.max_position_embeddings,
        padding_id=raw.pad_token_id if counts_from_padding else None,
    )
    if (counts_from_padding and raw.pad_token_id is None) or encoding.first_position >= encoding.num_positions:
        raise StartupError(f"{path} is inconsistent: it needs a pad_token_id, and positions beyond that")
    return ModelConfig(
        vocab_size=raw.vocab_size,
        hidden_size=raw.hidden_size,
        intermediate_size=raw.intermediate_size,
        num_layers=raw.num_hidden_layers,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_attention_heads,
        head_dim=raw.hidden_size // raw.num_attention_heads,
        context_length=encoding.num_positions - encoding.first_position,
        norm_eps=raw.layer_norm_eps,
        tied_embeddings=True,
        rope=Rope(),
        model_type=raw.model_type,
        dtype=raw.dtype or raw.torch_dtype or "float32",
        encoding=encoding,
    )


def encoder_layer_of(config: ModelConfig, index: int, shard: Shard) -> EncoderLayerLayout:
    name, hidden, inner = f"encoder.layer.{index}", config.hidden_size, config.intermediate_size
    own = range(shard.heads.start * config.head_dim, shard.heads.stop * config.head_dim)
    return EncoderLayerLayout(
        name,
        qkv=tuple(
            Projection(f"{name}.attention.self.{part}", hidden, hidden, has_bias=True, outputs=own)
            for part in ("query", "key", "value")
        ),
        output=Projection(f"{name}.attention.output.dense", hidden, hidden, has_bias=True, inputs=own),
        up=Projection(f"{name}.intermediate.dense", inner, hidden, has_bias=True, outputs=shard.inner),
        down=Projection(f"{name}.output.dense", hidden, inner, has_bias=True, inputs=shard.inner),
    )
