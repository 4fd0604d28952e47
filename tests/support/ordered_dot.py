"""The interpreter's dot is numpy's, whose bits depend on a row's place in the tile. A GPU's do not.

`install` also spares the interpreter work that changes no result, and that takes more than half of its time.
As a script, this is a loader whose workers have the same replacements.
"""

import dataclasses
import runpy
from functools import cache
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_patch, _look_up = interpreter._patch_lang, cache(interpreter._get_np_dtype)
_make_tensor, _make_block_type = tl.tensor.__init__, tl.block_type.__init__
_fields = {}  # of the first tensor and the first block type of each kind


def _dot(self, a, b, sums, *_):
    total, left, right = sums.data.copy(), a.data.astype(np.float32), b.data.astype(np.float32)
    for k in range(left.shape[1]):
        total += left[:, k, None] * right[k]
    return interpreter.TensorHandle(total, sums.dtype.scalar)


@cache
def _patch_for_good(kernel):
    """It would replace all of `tl` at each call of a kernel or a helper. This process never compiles one."""
    _patch(kernel)
    return SimpleNamespace(restore=lambda: None)


def _numpy_dtype(dtype):
    """It would build its table for each value."""
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _look_up(dtype.scalar)


def _tensor(self, handle, type):
    """It would describe the same few shapes again for each value, as would a block's type."""
    if type.name not in _fields:
        _make_tensor(self, handle, type)
        _fields[type.name] = vars(self) | {"handle": None}
    vars(self).update(_fields[type.name], handle=handle, type=type, dtype=type.scalar)


def _block_type(self, element_ty, shape):
    if (key := (element_ty.name, *map(int, shape))) not in _fields:
        _make_block_type(self, element_ty, shape)
        _fields[key] = vars(self).copy()
    vars(self).update(_fields[key], element_ty=element_ty)


def install():
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter._patch_lang, interpreter._get_np_dtype = _patch_for_good, _numpy_dtype
    tl.tensor.__init__, tl.block_type.__init__ = _tensor, _block_type
    # It would check each integer sum for overflow, and then drop the verdict, since `debug` is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


if __name__ == "__main__":
    install()
    np.seterr(all="ignore")
    runpy.run_module("creche.engine.processes.loader_main", run_name="__main__")
