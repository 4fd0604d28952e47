"""Opening a back end."""

from creche.kernels.choice import BackendError, resolve
from creche.kernels.cpu.library import usable_libraries
from creche.kernels.cpu.ops import NativeOps
from creche.kernels.ops import Ops
from creche.kernels.reference import ReferenceOps

__all__ = ["BackendError", "choose_backend"]


def choose_backend(
    name: str, num_threads: int, block_size: int, *, exact: bool = True
) -> tuple[Ops, str | None]:
    libraries = usable_libraries()
    name, warning = resolve(name, libraries, block_size)
    if name == "reference":
        return ReferenceOps(num_threads), warning
    return NativeOps(name, libraries[name], num_threads, exact=exact), warning
