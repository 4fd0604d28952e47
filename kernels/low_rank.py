"""What LoRA adapters add to one matrix's product. Every back end keeps them in this layout.

An adapter adds `scale * (x @ A.T) @ B.T` to each *part* of the matrix, such as q, k and v. The first product
*shrinks* a line to the adapter's rank, and the second *expands* it to the line's *deltas*. Nothing past a
part's own rank is read, so a slot needs no clearing and its size changes no bit.
"""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from creche.kernels.choice import LOW_RANK_PANEL as PANEL

MAX_PARTS = 3
NO_SLOT = -1


@attrs.frozen(eq=False, kw_only=True)
class LowRank:
    widths: tuple[int, ...]  # each part's outputs
    a: Tensor  # [slots, parts, max_rank, inputs]
    b: Tensor  # [slots, panels, max_rank, PANEL]: B.T cut into panels of outputs. Each part starts a new one
    ranks: Tensor  # int32 [slots, parts]; 0 where the adapter leaves a part alone
    scales: Tensor  # fp32 [slots, parts]
    # int32: each line's slot, for a product of up to that many. A line with NO_SLOT gets the very bits that it
    # would get from the matrix alone.
    slots: Tensor

    @classmethod
    def empty(
        cls,
        empty: Callable[[Sequence[int], torch.dtype], Tensor],
        dtype: torch.dtype,
        *,
        widths: Sequence[int],
        num_inputs: int,
        num_slots: int,
        max_rank: int,
        slots: Tensor,
    ) -> "LowRank":
        """Every slot starts with an adapter that adds nothing."""
        return cls(
            widths=tuple(widths),
            a=empty((num_slots, len(widths), max_rank, num_inputs), dtype),
            b=empty((num_slots, sum(map(_num_panels, widths)), max_rank, PANEL), dtype),
            ranks=torch.zeros(num_slots, len(widths), dtype=torch.int32, device=slots.device),
            scales=torch.zeros(num_slots, len(widths), dtype=torch.float32, device=slots.device),
            slots=slots,
        )

    @property
    def max_rank(self) -> int:
        return self.a.shape[2]

    @property
    def padded_widths(self) -> tuple[int, ...]:
        """For kernels, which take as many parts as there can be."""
        return self.widths + (0,) * (MAX_PARTS - len(self.widths))

    def clear(self, slot: int) -> None:
        self.ranks[slot] = 0

    def extend(self, slot: int, part: int, first: int, a: Tensor, b: Tensor, scale: float) -> None:
        """Write the rows of A and of B.T from number `first` on, and make the part's rank end with them."""
        rows = slice(first, first + len(a))
        self.a[slot, part, rows] = a
        panels = functional.pad(b, (0, -b.shape[1] % PANEL)).view(len(b), -1, PANEL)
        self.b[slot, self._panels(part), rows] = panels.transpose(0, 1)
        self.ranks[slot, part], self.scales[slot, part] = rows.stop, scale

    def read(self, slot: int, part: int) -> tuple[Tensor, Tensor]:
        """A and B.T, in fp32."""
        rank = int(self.ranks[slot, part])
        b = self.b[slot, self._panels(part), :rank].transpose(0, 1).flatten(1)
        return self.a[slot, part, :rank].float(), b[:, : self.widths[part]].float()

    def _panels(self, part: int) -> slice:
        first = sum(map(_num_panels, self.widths[:part]))
        return slice(first, first + _num_panels(self.widths[part]))


def _num_panels(width: int) -> int:
    return -(-width // PANEL)
