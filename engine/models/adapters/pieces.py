"""What the bytes of a `Fill` hold. A piece is a list of bands, and a slot's first piece also clears it."""

from collections.abc import Iterable, Iterator

import msgspec

PIECE_BYTES = 2 << 20


class Band(msgspec.Struct, frozen=True, array_like=True):
    """Some of the rows of one projection's A and B.T, whole for every rank of a group to cut its own from."""

    projection: str
    first: int  # the projection's earlier bands have this many rows
    scale: float
    a_dtype: str  # as torch names it
    a: bytes
    b_dtype: str
    b: bytes


def encode(bands: Iterable[Band]) -> Iterator[bytes]:
    piece: list[Band] = []
    size = 0
    for band in bands:
        if piece and size + len(band.a) + len(band.b) > PIECE_BYTES:
            yield msgspec.msgpack.encode(piece)
            piece, size = [], 0
        piece.append(band)
        size += len(band.a) + len(band.b)
    yield msgspec.msgpack.encode(piece)


def decode(piece: bytes) -> list[Band]:
    return msgspec.msgpack.decode(piece, type=list[Band])
