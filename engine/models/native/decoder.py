"""The decoder of every native family, written once in terms of the ops. With other parts, it is an encoder."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Protocol

import attrs
from torch import Tensor

from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layers import Activations, Layer, Norm, RmsNorm
from creche.kernels.ops import Batch, Matrix, Ops


class AnyDecoder(Hashable, Protocol):
    """What the runner needs: our decoder, or one of transformers'."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def ops(self) -> Ops: ...

    @property
    def max_length(self) -> int: ...

    def forward(self, batch: Batch, caches: Sequence[Tensor], x: Activations) -> None:
        """Extend each layer's cache with the batch, and leave in `x.hidden` what `final_hidden` needs."""

    def final_hidden(self, x: Activations) -> None:
        """Given some of the lines that `forward` left, in `x.hidden`, put their final states in `x.normed`."""

    def head(self, out: Tensor, x: Activations) -> None:
        """Write to `out` the logits of the final hidden states in `x.normed`."""

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """A quicker way, if there is one, to repeat calls of the three above on the same tensors."""


@attrs.frozen(eq=False, kw_only=True)
class Decoder:
    config: ModelConfig
    ops: Ops
    max_length: int
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    lm_head: Matrix
    places: Tensor | None = None  # an encoder's embeddings of token types and positions: see `Encoding`

    def forward(self, batch: Batch, caches: Sequence[Tensor], x: Activations) -> None:
        """Stops short of the last feed-forward. No cache depends on it, so most prompt tokens never need it."""
        batch = attrs.evolve(batch, notes={})
        self._embed(x.hidden, batch.token_ids)
        if self.config.style.scales_embedding:
            self.ops.interject(partial(x.hidden.mul_, self.config.hidden_size**0.5))
        if self.config.layer_input_size:
            self.ops.interject(partial(x.embedded.copy_, x.hidden))
        if self.places is not None:
            assert batch.places is not None
            self.ops.add_lookup(x.hidden, self.places, batch.places)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            layer.mixer_norm.apply(self.ops, x)
            with self._branch(x, layer.mixer_output_norm) as y:
                seen = cache if layer.kv_from is None else caches[layer.kv_from]
                layer.mixer.add(self.ops, y, cache, seen, batch.of_layer(index))
            if layer is not self._deferred:
                self._feed_forward(layer, x)
                self._finish(layer, x, batch)

    def final_hidden(self, x: Activations) -> None:
        if self._deferred:
            self._feed_forward(self._deferred, x)
        self.final_norm.apply(self.ops, x)

    def head(self, out: Tensor, x: Activations) -> None:
        self._logits(out, x)
        if self.config.logit_cap:
            self.ops.soft_cap(out, self.config.logit_cap)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.ops.record(calls)

    @property
    def _deferred(self) -> Layer | None:
        """The layer whose feed-forward waits for `final_hidden`: the last, unless it has more to do then."""
        last = self.layers[-1]
        return last if last.own_input is None and last.scale is None else None

    def _finish(self, layer: Layer, x: Activations, batch: Batch) -> None:
        if layer.own_input:
            layer.own_input.add(self.ops, x, batch.token_ids)
        if layer.scale is not None:
            self.ops.interject(partial(x.hidden.mul_, layer.scale))

    def _feed_forward(self, layer: Layer, x: Activations) -> None:
        layer.feed_forward_norm.apply(self.ops, x)
        with self._branch(x, layer.feed_forward_output_norm) as y:
            layer.feed_forward.add(self.ops, y)

    @contextmanager
    def _branch(self, x: Activations, norm: RmsNorm | None) -> Iterator[Activations]:
        """The buffers for a part to add to. A norm on its output must wait until the ranks have summed that."""
        if norm:
            self.ops.interject(x.branch.zero_)
        y = attrs.evolve(x, hidden=x.branch) if norm else x
        with self._adding_to(y.hidden):
            yield y
        if norm:
            self.ops.add_rms_norm(x.hidden, x.branch, norm.weight, norm.eps)

    # Ranks exchange tensors in the next three methods, so `ShardedDecoder` overrides them.

    def _logits(self, out: Tensor, x: Activations) -> None:
        self.ops.linear(out, x.normed, self.lm_head)

    def _embed(self, hidden: Tensor, token_ids: Tensor) -> None:
        self.ops.embed(hidden, self.embedding, token_ids)

    def _adding_to(self, hidden: Tensor) -> AbstractContextManager[None]:
        return nullcontext()
