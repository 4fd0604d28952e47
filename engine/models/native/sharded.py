"""The decoder of one rank. Each holds the whole residual stream, and computes its part of what is added."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import attrs
import torch
from torch import Tensor

from creche.engine.models.native.decoder import Decoder
from creche.engine.models.native.layers import Activations


class Collectives(Protocol):
    @property
    def rank(self) -> int: ...

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor`, on every rank, with the sum of all ranks' tensors, added in the order of ranks."""

    def gather(self, tensor: Tensor) -> Sequence[Tensor]:
        """Returns every rank's tensor on rank 0, and nothing on the others."""


@attrs.frozen(eq=False, kw_only=True)
class ShardedDecoder(Decoder):
    group: Collectives
    vocabularies: tuple[range, ...]  # by rank: the token ids in its part of the embedding and the head

    def _embed(self, hidden: Tensor, token_ids: Tensor) -> None:
        """Each rank looks up the tokens in its own range and zeroes the rest, so the sum has them all."""
        own, rows = self.vocabularies[self.group.rank], torch.empty_like(token_ids)

        def find_rows() -> None:
            torch.sub(token_ids, own.start, out=rows).clamp_(0, len(own) - 1)

        def combine() -> None:
            self.group.sum(hidden.masked_fill_((token_ids != rows + own.start)[:, None], 0))

        self.ops.interject(find_rows)
        self.ops.embed(hidden, self.embedding, rows)
        self.ops.interject(combine)

    @contextmanager
    def _adding_to(self, hidden: Tensor) -> Iterator[None]:
        if self.group.rank:  # the stream so far is counted once, in rank 0's term
            self.ops.interject(hidden.zero_)
        yield
        self.ops.interject(partial(self.group.sum, hidden))

    def _logits(self, out: Tensor, x: Activations) -> None:
        """Only rank 0, which samples, gets the logits. Each rank's part starts out at the front of `out`."""

        def front(tensor: Tensor, width: int) -> Tensor:
            return tensor.view(-1)[: len(out) * width].view(len(out), width)

        def combine() -> None:
            parts = self.group.gather(front(out, max(map(len, self.vocabularies))))
            for part, ids in zip(parts, self.vocabularies, strict=False):
                out[:, ids.start : ids.stop] = front(part, len(ids))

        self.ops.linear(front(out, self.lm_head.num_outputs), x.normed, self.lm_head)
        self.ops.interject(combine)
