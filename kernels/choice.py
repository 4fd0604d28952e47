"""Choosing a back end by name. Nothing here imports torch, so the engine's process can use it."""

from collections.abc import Collection
from typing import Literal

import attrs

from creche.kernels.cpu.library import KEY_STRIP

Activation = Literal["gelu", "gelu_tanh", "relu", "tanh"]  # what a product can end with
Gate = Literal["silu", "gelu_tanh"]  # the activation of a gated product

GROUP_SIZE = 32  # weights that are quantized at load share a scale in groups of this size, as do their inputs
MAX_REWIND = 16  # the positions that a recurrent state can go back by, when a draft is rejected
MINIFLOAT_STEP = 8  # a CPU pads each group of FP8 or MXFP4 weights to a multiple of this
LOW_RANK_PANEL = 32  # an adapter's outputs are kept in panels of this many
NOT_BUILT = (
    "THE NATIVE KERNELS WERE NOT BUILT. The reference back end is several times slower, takes twice the "
    "memory, and lets answers change with the batch. Install a C++ compiler, then reinstall creche."
)


@attrs.frozen
class Clamp:
    """gpt-oss's gate: g * sigmoid(alpha * g) * (up + 1), with g at most `limit` and up within that of 0."""

    limit: float
    alpha: float


class BackendError(Exception):
    pass


def resolve(name: str, libraries: Collection[str], block_size: int) -> tuple[str, str | None]:
    """The back end that `name` stands for, and a warning if `auto` had to fall back on the reference."""
    if name == "reference" or (name == "auto" and not libraries):
        return "reference", NOT_BUILT if name == "auto" else None
    name = next(iter(libraries)) if name == "auto" else name
    if name not in libraries:
        choices = ", ".join([*libraries, "reference"])
        raise BackendError(
            f"--kernels {name} was not built or cannot run on this machine, which has: {choices}. "
            "`make install` and `pip install` build them all"
        )
    if block_size % KEY_STRIP:
        raise BackendError(f"--block-size must be a multiple of {KEY_STRIP} on a CPU, not {block_size}")
    return name, None


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
