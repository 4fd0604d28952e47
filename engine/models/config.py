"""What a checkpoint's JSON files say about the model. Read without torch, so that mistakes show at once."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import attrs
import msgspec

from creche.engine.errors import StartupError, first_line
from creche.engine.pooler import Pooler
from creche.kernels.choice import Activation, Clamp, Gate
from creche.kernels.recurrence import DeltaShape

Size = Annotated[int, msgspec.Meta(gt=0)]
Depth = Annotated[int, msgspec.Meta(gt=0, le=4096)]  # a number of layers
Positive = Annotated[float, msgspec.Meta(gt=0)]
Method = Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "mxfp4"]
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
    # These divide longrope's frequencies. A `ModelConfig` keeps only the one that is in force.
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None

    def num_dims(self, head_dim: int) -> int:
        """How much of each head it turns. The `proportional` type spans a head, and holds some pairs still."""
        return (
            head_dim if self.rope_type == "proportional" else int(head_dim * (self.partial_rotary_factor or 1))
        )


@attrs.frozen(kw_only=True)
class Style:
    """How a family's arithmetic differs from Llama's, whatever its config says."""

    gate: Gate = "silu"
    scales_embedding: bool = False  # by the root of its width
    norms_outputs: bool = False  # of attention and the MLP, before they join the residual stream
    norms_from_one: bool = False  # a norm's weights are stored less 1
    norms_values: bool = False  # each value head, with no weights
    scales_layers: bool = False  # each layer ends by multiplying the residual stream by a number of its own
    has_sinks: bool = False  # each query head has a score of its own, which takes a share of its attention


@attrs.frozen
class Recurrence:
    """Makes a layer a gated DeltaNet. Its heads are then value heads, and its KV heads those of keys."""

    value_dim: int
    num_taps: int  # of its convolution


@attrs.frozen(kw_only=True)
class LayerShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    kv_from: int | None = None  # the earlier layer whose cache it reads, if it computes no keys and values
    keys_as_values: bool = False  # one projection gives both
    gates_output: bool = False  # each query is followed by a gate on what it attends to
    recurrence: Recurrence | None = None

    @property
    def delta(self) -> DeltaShape | None:
        if self.recurrence is None:
            return None
        return DeltaShape(
            num_key_heads=self.num_kv_heads,
            num_value_heads=self.num_heads,
            key_dim=self.head_dim,
            **attrs.asdict(self.recurrence),
        )

    @property
    def num_own_kv_heads(self) -> int:
        return self.num_kv_heads if self.kv_from is None else 0

    @property
    def query_size(self) -> int:
        """The width of what the mixer gives its last matrix."""
        return self.num_heads * (self.recurrence.value_dim if self.recurrence else self.head_dim)

    @property
    def qkv_size(self) -> int:
        return self.query_size * (1 + self.gates_output) + 2 * self.num_own_kv_heads * self.head_dim

    @property
    def mixer_size(self) -> int:
        """The mixer's weights for each unit of the residual stream."""
        return (
            self.qkv_size + self.query_size + (self.query_size + 2 * self.num_heads if self.recurrence else 0)
        )

    @property
    def buffer_widths(self) -> tuple[int, int, int, int]:
        """What it needs of `qkv`, `attended`, `gated` and `scores`. A mixer with gates borrows the last two."""
        if self.recurrence:
            borrowed = self.query_size, 2 * self.num_heads
        else:
            borrowed = (self.qkv_size - self.query_size) * self.gates_output, 0
        return self.qkv_size, self.query_size, max(self.intermediate_size, borrowed[0]), borrowed[1]


@attrs.frozen
class Mixture:
    num_experts: int
    num_active: int
    size: int  # of an expert's inner layer
    normalize: bool  # whether the weights of a token's active experts are scaled to sum to 1
    layers: tuple[int, ...]  # those that have experts; the others have one MLP
    has_shared: bool = False  # every token also takes one of the MLP's size, with a gate of its own
    clamp: Clamp | None = None


@attrs.frozen
class QuantFormat:
    """How a checkpoint stores its 8-bit or 4-bit weights."""

    method: Method
    group_size: int | None  # how many inputs share a scale; None is all of them
    ignored: tuple[str, ...] = ()  # patterns that match the modules that are not quantized
    act_order: bool = False  # a group's inputs are not adjacent; a `g_idx` tensor gives each input's group
    block_height: int | None = 1  # in FP8, how many outputs share a scale; None is all of them
    at_load: bool = False  # the checkpoint has wider floats, which are rounded as they load

    @property
    def name(self) -> str:
        return self.method if self.method in ("fp8", "mxfp4") else f"{self.method} 4-bit"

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
class Encoding:
    """What an encoder has and a decoder lacks. It adds to each token's embedding that of its *place*."""

    activation: Activation
    num_types: int
    num_positions: int
    padding_id: int | None = None  # if set, positions count from it, and pass over that token

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1

    def places(self, token_ids: Sequence[int], second_segment: int | None) -> list[int]:
        """For each token of a whole prompt, its type times `num_positions`, plus its position."""
        padding = self.padding_id
        places = list(range(self.first_position, self.first_position + len(token_ids)))
        if padding is not None and padding in token_ids:
            counts = accumulate(int(token_id != padding) for token_id in token_ids)
            places = [padding + n * (t != padding) for t, n in zip(token_ids, counts, strict=True)]
        if second_segment is not None and self.num_types > 1:
            places[second_segment:] = [place + self.num_positions for place in places[second_segment:]]
        return places


@attrs.frozen
class Dense:
    """A layer that a pooled vector passes through."""

    name: str
    num_inputs: int
    num_outputs: int
    has_bias: bool = True
    activation: Activation | None = None
    file: str | None = None  # that holds it, if the model's own files do not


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
    biases: tuple[str, ...] = ()  # among qkv, output, mlp and router
    qk_norm: bool = False
    windows: tuple[int, ...] = ()  # each layer's sliding window, or 0; may be empty if no layer has one
    mixture: Mixture | None = None
    quant_format: QuantFormat | None = None
    foreign: Foreign | None = None
    pooler: Pooler | None = None  # with one, the model pools and cannot generate
    dense_layers: tuple[Dense, ...] = ()
    encoding: Encoding | None = None
    style: Style = Style()
    layer_ropes: tuple[Rope | None, ...] = ()  # each layer's, if any; empty if all have `rope`
    attention_scale: float | None = None  # of the scores; by default head_dim ** -0.5
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap); 0 is none
    wrapper: str | None = None  # the checkpoint's own model_type, if this is the text model within it
    layer_shapes: tuple[LayerShape, ...] = ()  # empty if every layer has the sizes above
    layer_input_size: int = 0  # of the embedding that each layer has for itself, if any

    @property
    def shapes(self) -> tuple[LayerShape, ...]:
        """Each layer's."""
        usual = LayerShape(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            intermediate_size=self.intermediate_size,
        )
        return self.layer_shapes or (usual,) * self.num_layers

    @property
    def cache_owners(self) -> list[int]:
        """For each layer, the one whose cache it reads."""
        return [layer if shape.kv_from is None else shape.kv_from for layer, shape in enumerate(self.shapes)]

    def rope_of(self, layer: int) -> Rope | None:
        return self.layer_ropes[layer] if self.layer_ropes else self.rope

    @property
    def head_size(self) -> int:
        """The width of what the head gives for a token: its logits, or a pooling model's vector."""
        if self.pooler is None:
            return self.vocab_size
        return self.dense_layers[-1].num_outputs if self.dense_layers else self.hidden_size

    def packs_head(self, bits: int | None) -> bool:
        """Whether the head for logits is a matrix of its own, if weights are quantized to `bits`."""
        return self.pooler is None and bool(self.foreign or bits or not self.tied_embeddings)

    @property
    def num_layer_weights(self) -> int:
        """The number of weights that a token passes through in the layers. Each costs it one multiply-add."""
        if self.foreign:
            return max(self.foreign.num_linear_weights - self.vocab_size * self.hidden_size, 1)
        per_unit, own_input = 2 if self.encoding else 3, 3 * self.layer_input_size
        widths = sum(s.mixer_size + per_unit * s.intermediate_size + own_input for s in self.shapes)
        if mixture := self.mixture:
            replaced = 0 if mixture.has_shared else self.intermediate_size
            widths += 3 * len(mixture.layers) * (mixture.num_active * mixture.size - replaced)
        return self.hidden_size * widths

    @property
    def activation_widths(self) -> tuple[int, ...]:
        """The widths of a step's buffers, in the order of `layers.Activations`."""
        hidden, own = self.hidden_size, self.layer_input_size
        least = 0, 0, own, self.mixture.num_experts if self.mixture else 0
        widest = map(max, zip(least, *(shape.buffer_widths for shape in self.shapes), strict=True))
        return hidden, hidden, *widest, hidden * self.style.norms_outputs, hidden * bool(own), own, own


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
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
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
