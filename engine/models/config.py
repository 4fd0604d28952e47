"""What a checkpoint's JSON files say about the model. Read without torch, so that mistakes show at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import attrs
import msgspec

from creche.engine.errors import StartupError, first_line

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Parsed = TypeVar("Parsed")


@attrs.frozen
class Rope:
    rope_type: str | None = None
    type: str | None = None  # the older name of `rope_type`
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192


@attrs.frozen
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    tied_embeddings: bool
    rope: Rope  # with `rope_type` and `rope_theta` filled in

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def num_layer_weights(self) -> int:
        """In the matrices of all layers, each of which costs every token one multiply-add."""
        widths = self.qkv_size + self.num_heads * self.head_dim + 3 * self.intermediate_size
        return self.num_layers * self.hidden_size * widths


@attrs.frozen
class GenerationConfig:
    """The checkpoint's sampling defaults."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=0.01, le=100)] | None = None

    @property
    def eos_token_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


@attrs.frozen
class _Kind:
    model_type: str | None = None
    quantization_config: dict[str, object] | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False


@attrs.frozen
class _Llama:
    """config.json, with transformers' defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope | None = None  # transformers 5 merges the next two into this
    rope_scaling: Rope | None = None
    rope_theta: Positive = 10000.0


def read_model_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    path = folder / "config.json"
    kind = read_json(path, _Kind, overrides)
    if kind.model_type != "llama":
        raise StartupError(f"model type {kind.model_type!r} is not supported: use a model of type 'llama'")
    if kind.quantization_config is not None:
        raise StartupError("quantized checkpoints are not supported: use the model's 16-bit weights")
    if kind.hidden_act != "silu" or kind.attention_bias or kind.mlp_bias:
        raise StartupError(f"{path} asks for biases or an activation other than silu, which are not supported")

    raw = read_json(path, _Llama, overrides)
    rope = raw.rope_parameters or raw.rope_scaling or Rope()
    rope_type = rope.rope_type or rope.type or "default"
    if rope_type not in ("default", "linear", "llama3"):
        raise StartupError(f"rope type {rope_type!r} is not supported: only default, linear and llama3 are")
    config = ModelConfig(
        vocab_size=raw.vocab_size,
        hidden_size=raw.hidden_size,
        intermediate_size=raw.intermediate_size,
        num_layers=raw.num_hidden_layers,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_key_value_heads or raw.num_attention_heads,
        head_dim=raw.head_dim or raw.hidden_size // raw.num_attention_heads,
        context_length=raw.max_position_embeddings,
        norm_eps=raw.rms_norm_eps,
        tied_embeddings=raw.tie_word_embeddings,
        rope=attrs.evolve(rope, rope_type=rope_type, rope_theta=rope.rope_theta or raw.rope_theta),
    )
    if config.num_heads % config.num_kv_heads or config.head_dim % 2:
        raise StartupError(f"{path} is inconsistent: KV heads must divide heads, and head_dim must be even")
    return config


def read_generation_config(
    folder: Path, source: str = "auto", overrides: Mapping[str, Any] | None = None
) -> GenerationConfig:
    """Sampling defaults from the model, from nowhere (`vllm`) or from another folder; and every EOS id."""
    model = read_json(folder / "config.json", GenerationConfig, overrides)
    path = folder / "generation_config.json"
    own = read_json(path, GenerationConfig) if path.exists() else model
    chosen = own if source == "auto" else GenerationConfig()
    if source not in ("auto", "vllm"):
        chosen = read_json(Path(source).expanduser() / path.name, GenerationConfig)
    return attrs.evolve(chosen, eos_token_id=[*chosen.eos_token_ids, *own.eos_token_ids, *model.eos_token_ids])


def read_json(path: Path, kind: type[Parsed], overrides: Mapping[str, Any] | None = None) -> Parsed:
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        if overrides and overrides.keys() & {"rope_scaling", "rope_theta"} and "rope_parameters" in fields:
            merged = fields.pop("rope_parameters") or {}  # or the new spelling would hide the override
            fields |= {"rope_theta": merged.pop("rope_theta", 10000.0), "rope_scaling": merged}
        return msgspec.convert(fields | dict(overrides or {}), kind)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{path} is not valid: {first_line(error)}") from error
