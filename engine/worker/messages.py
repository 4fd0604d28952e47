"""The messages that set a worker up, and those with which rank 0 instructs the other ranks.

Starting a worker takes three exchanges:

1. The engine sends a loader its `Assignment`, and gets a `ModelReport`.
2. It sends each forked worker `Join`, and gets a `ModelReport`. In a group, rank 0 first sends a `Meeting`.
3. It sends each `Begin`, and gets its `DeviceInfo`. From then on they speak device/protocol.py.

A loader for new weights is first sent an `Audition`, and answers with a `ModelReport` too.
"""

from collections.abc import Sequence

from creche.engine.device.protocol import Message, Transfer
from creche.engine.grammars.compiler import Vocabulary
from creche.engine.machine.gpus import Gpu
from creche.engine.models.checkpoints.identity import Identity
from creche.engine.models.config import ModelConfig
from creche.engine.options import Options


class Assignment(Message, frozen=True):
    """Which model to load, and for which rank."""

    config: ModelConfig
    files: tuple[str, ...]  # of the weights
    options: Options
    num_blocks: int | None = None  # set if an earlier worker has already sized the pool
    vocabulary: Vocabulary | None = None  # for grammars
    gpu: Gpu | None = None
    rank: int = 0
    num_neighbours: int = 1  # the ranks on its machine, itself included
    identity: Identity | None = None  # of the weights, if they have been loaded before


class Audition(Message, frozen=True):
    """Asks a standby to check new weights, and to keep none of them yet."""

    assignment: Assignment
    tokenizer_json: bytes | None  # the tokenizer that came with them


class ModelReport(Message, frozen=True):
    """A loaded model's room for KV. Only the process that read the weights fills in `summary`, for the log."""

    num_blocks: int = 0
    num_host_blocks: int = 0
    summary: str = ""
    warning: str | None = None
    identity: Identity | None = None


class Meeting(Message, frozen=True):
    """Where rank 0 waits for the others."""

    host: str
    port: int


class Venue(Message, frozen=True):
    """Rank 0's first word to each other rank: where they set up their exchange of tensors."""

    port: int = 0  # of torch.distributed's store
    socket_name: bytes = b""  # of the Unix socket that hands out shared memory


class Join(Message, frozen=True):
    """Tells a new worker where the other ranks are, and the pool size and weights of any workers before it."""

    host: str  # its own address
    secret: str
    meeting: Meeting | None  # None for rank 0
    num_blocks: int | None
    identity: Identity | None = None


class Begin(Message, frozen=True):
    """Tells a worker to allocate its pool and swap space, at sizes that every rank has room for."""

    num_blocks: int
    num_host_blocks: int


class Forward(Message, frozen=True):
    """Run a forward pass. The first three fields have an item for each token, as in a `Batch`."""

    token_ids: Sequence[int]
    positions: Sequence[int]
    table_starts: Sequence[int]
    # Writes to the buffer of block tables, to be made before the pass: tables[table_indices] = table_blocks.
    table_indices: Sequence[int] = ()
    table_blocks: Sequence[int] = ()
    # A token may still be being sampled, by the step before. For each token up to the last such one, this has
    # the line of that step's logits to take it from, or -1 if it is known.
    feed: Sequence[int] = ()
    places: Sequence[int] = ()  # for an encoder, one for each token but the padding
    adapter_slots: Sequence[int] = ()  # one for each token, unless none of them has an adapter


class Project(Message, frozen=True):
    """Compute the logits of these tokens of the last forward pass."""

    indices: list[int]


Instruction = Forward | Project | Transfer
