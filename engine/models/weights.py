"""Reading tensors from safetensors shards, one at a time."""

import zlib
from collections.abc import Callable, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from creche.engine.errors import StartupError, first_line

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights:
    def __init__(self, shards: Sequence[str]) -> None:
        self._shard_by_name: dict[str, str] = {}
        self._dtypes: dict[str, str] = {}
        self.on_read: Callable[[int], object] = lambda num_values: None
        for shard in shards:
            try:
                with safe_open(shard, framework="pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._shard_by_name[name] = shard
                        self._dtypes[name] = file.get_slice(name).get_dtype()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{shard} is damaged; download it again ({first_line(error)})") from error

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._dtypes:
            raise StartupError(f"the checkpoint has no tensor {name}: its weights do not match its config.json")
        if self._dtypes[name] not in DTYPES:
            raise StartupError(f"tensor {name} is {self._dtypes[name]}: only BF16, F16 and F32 are supported")
        return DTYPES[self._dtypes[name]]

    def read(self, name: str, *shape: int) -> Tensor:
        self.dtype(name)
        # Opened each time, so that the file's pages leave our resident memory with the tensor.
        with safe_open(self._shard_by_name[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        self.on_read(tensor.numel())
        return tensor


class DummyWeights(Weights):
    """Random bf16 weights, the same each time, for measuring a model from its config alone."""

    def dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03, generator=generator)
        self.on_read(tensor.numel())
        return tensor + 1 if len(shape) == 1 else tensor
