"""What a checkpoint's JSON files say about the model. Read without torch, so that mistakes show at once."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import attrs
import msgspec

from creche.engine.errors import StartupError, first_line
from creche.engine.pooler import Pooler

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Method = Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]
Parsed = TypeVar("Parsed")


@attrs.frozen
class Rope:
    rope_type: str | None = None
    type: str | None = None  # the older name of `rope_type`
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0  # these two are llama3's
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: float | None = None
    beta_fast: Positive | None = None  # the rest are YaRN's
    beta_slow: Positive | None = None
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = True


@attrs.frozen
class Mixture:
    num_experts: int
    num_active: int
    size: int  # of an expert's inner layer
    normalize: bool  # whether the weights of a token's active experts are scaled to sum to 1
    layers: tuple[int, ...]  # those that have experts; the others have one MLP


@attrs.frozen
class QuantFormat:
    """How a checkpoint stores its 4-bit weights."""

    method: Method
    group_size: int | None  # how many inputs share a scale; None is all of them
    ignored: tuple[str, ...] = ()  # patterns that match the modules that are not quantized
    act_order: bool = False  # a group's inputs are not adjacent; a `g_idx` tensor gives each input's group

    def covers(self, module: str) -> bool:
        """Whether the config says that `module` is quantized. The checkpoint's tensors have the last word."""
        return not any(re.search(pattern, module) for pattern in self.ignored)


@attrs.frozen
class Foreign:
    """A model that runs on transformers' own code."""

    folder: str
    num_linear_weights: int  # which the ops multiply
    num_other_weights: int  # which torch keeps, in fp32
    weights_entry: str | None = None  # the file of its weights, or the index of their shards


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
    rope: Rope  # with its type, theta and original context filled in
    model_type: str = "llama"
    dtype: str = "float32"  # as config.json has it
    biases: tuple[str, ...] = ()  # among qkv, output and mlp
    qk_norm: bool = False
    windows: tuple[int, ...] = ()  # each layer's sliding window, or 0; may be empty if no layer has one
    mixture: Mixture | None = None
    quant_format: QuantFormat | None = None
    foreign: Foreign | None = None
    pooler: Pooler | None = None  # with one, the model pools and cannot generate

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def num_layer_weights(self) -> int:
        """The number of weights that a token passes through in the layers. Each costs it one multiply-add."""
        if self.foreign:
            return max(self.foreign.num_linear_weights - self.vocab_size * self.hidden_size, 1)
        widths = self.num_layers * (self.qkv_size + self.num_heads * self.head_dim + 3 * self.intermediate_size)
        if mixture := self.mixture:
            widths += 3 * len(mixture.layers) * (mixture.num_active * mixture.size - self.intermediate_size)
        return self.hidden_size * widths

    @property
    def activation_widths(self) -> tuple[int, ...]:
        """The widths of a step's buffers, in the order of `layers.Activations`."""
        attended, scores = self.num_heads * self.head_dim, self.mixture.num_experts if self.mixture else 0
        return self.hidden_size, self.hidden_size, self.qkv_size, attended, self.intermediate_size, scores


@attrs.frozen
class GenerationConfig:
    """The checkpoint's sampling defaults."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=0.01, le=100)] | None = None
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @property
    def eos_token_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def read_json(path: Path, kind: type[Parsed]) -> Parsed:
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{path} is not valid: {first_line(error)}") from error
    return convert(fields, kind, path)


def convert(fields: object, kind: type[Parsed], path: Path) -> Parsed:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {first_line(error)}") from error
