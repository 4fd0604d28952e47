"""A pooling model. To the runner it is a decoder whose head gives a vector instead of logits."""

from collections.abc import Callable, Sequence
from functools import partial

import attrs
from torch import Tensor

from creche.engine.models.config import ModelConfig
from creche.engine.models.native.decoder import Decoder
from creche.engine.models.native.layers import Activations
from creche.engine.pooler import Method
from creche.kernels.choice import Activation
from creche.kernels.ops import Batch, Matrix, Ops

MAX_LINES = 256  # the most that a driver asks of the head at once


@attrs.frozen(eq=False)
class DenseLayer:
    matrix: Matrix
    activation: Activation | None
    buffer: Tensor  # [MAX_LINES, outputs], for a layer that another follows

    def apply(self, ops: Ops, out: Tensor, x: Tensor) -> None:
        if self.activation:
            ops.activated_linear(out, x, self.matrix, self.activation)
        else:
            ops.linear(out, x, self.matrix)


@attrs.frozen(eq=False)
class PoolingModel:
    """A row's vector comes from its last line if the method is `last`, and else from its first."""

    body: Decoder
    method: Method
    dense_layers: tuple[DenseLayer, ...]

    @property
    def config(self) -> ModelConfig:
        return self.body.config

    @property
    def ops(self) -> Ops:
        return self.body.ops

    @property
    def max_length(self) -> int:
        return self.body.max_length

    def forward(self, batch: Batch, caches: Sequence[Tensor], x: Activations) -> None:
        self.body.forward(batch, caches, x)
        if self._needs_every_state:
            self.body.final_hidden(x)
            self.ops.pool(x.hidden, x.normed, batch, takes_max=self.method == "max")

    def final_hidden(self, x: Activations) -> None:
        if self._needs_every_state:
            self.ops.interject(partial(x.normed.copy_, x.hidden))
        else:
            self.body.final_hidden(x)

    def head(self, out: Tensor, x: Activations) -> None:
        if not self.dense_layers:
            self.ops.interject(partial(out.copy_, x.normed))
        lines = x.normed
        for layer in self.dense_layers:
            target = out if layer is self.dense_layers[-1] else layer.buffer[: len(out)]
            layer.apply(self.ops, target, lines)
            lines = target

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.body.record(calls)

    @property
    def _needs_every_state(self) -> bool:
        return self.method in ("mean", "max")
