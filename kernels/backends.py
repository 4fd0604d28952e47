"""Choosing a back end at run time."""

from creche.kernels.ops import Ops
from creche.kernels.reference import ReferenceOps


class BackendError(Exception):
    pass


def choose_backend(name: str, num_threads: int, block_size: int) -> tuple[Ops, str | None]:
    """The back end, and a warning if the operator should know that it is second best."""
    return ReferenceOps(num_threads), None
