"""Whether a model's head is its embedding. The config says so, but as in transformers the tensors decide."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import msgspec

from creche.engine.models.checkpoints.tensors import Entry, list_tensors, missing
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layout import EMBEDDING, HEAD

READ_BYTES = 1 << 20


def settle_tying(config: ModelConfig, files: Sequence[Path]) -> ModelConfig:
    """Settled before any loader starts, since a head of its own takes memory that the pool cannot have."""
    tensors = list_tensors([str(file) for file in files])
    embedding, head = tensors.get(f"{EMBEDDING}.weight"), tensors.get(f"{HEAD}.weight")
    if embedding is None or (embedding is head and not config.tied_embeddings):
        raise missing(f"{EMBEDDING}.weight")
    if not config.tied_embeddings:
        return config
    is_packed = f"{HEAD}.qweight" in tensors or f"{HEAD}.weight_packed" in tensors
    return attrs.evolve(config, tied_embeddings=_are_equal(embedding, head) if head else not is_packed)


def _are_equal(first: Entry, second: Entry) -> bool:
    if first is second:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(a == b for a, b in zip(_bytes_of(first), _bytes_of(second), strict=True))


def _bytes_of(entry: Entry) -> Iterator[bytes]:
    """Read from the file itself, because safetensors can give bfloat16 only to torch, which is not loaded here.

    A file is the size of its header in 8 bytes, the header in JSON, and then the tensors.
    """
    with open(entry.path, "rb") as file:
        header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
        start, stop = header[entry.name]["data_offsets"]
        file.seek(file.tell() + start)
        for offset in range(start, stop, READ_BYTES):
            yield file.read(min(READ_BYTES, stop - offset))
