"""Choosing a back end at run time."""

from creche.kernels.cpu.library import usable_libraries
from creche.kernels.cpu.ops import KEY_STRIP, NativeOps
from creche.kernels.ops import Ops
from creche.kernels.reference import ReferenceOps

NOT_BUILT = (
    "THE NATIVE KERNELS WERE NOT BUILT. The reference back end is several times slower, takes twice the "
    "memory, and lets answers change with the batch. Install a C++ compiler, then reinstall creche."
)


class BackendError(Exception):
    pass


def choose_backend(
    name: str, num_threads: int, block_size: int, *, exact: bool = True
) -> tuple[Ops, str | None]:
    """The back end, and a warning if the operator should know that it is second best."""
    libraries = usable_libraries()
    if name == "reference" or (name == "auto" and not libraries):
        return ReferenceOps(num_threads), NOT_BUILT if name == "auto" else None
    name = next(iter(libraries)) if name == "auto" else name
    if name not in libraries:
        choices = ", ".join([*libraries, "reference"])
        raise BackendError(
            f"--kernels {name} was not built or cannot run on this machine, which has: {choices}"
        )
    if block_size % KEY_STRIP:
        raise BackendError(f"--block-size must be a multiple of {KEY_STRIP} on a CPU, not {block_size}")
    return NativeOps(name, libraries[name], num_threads, exact=exact), None
