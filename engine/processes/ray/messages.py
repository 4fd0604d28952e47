"""The messages between an engine and its placer, which is the process that drives Ray, or a rank's actor."""

from creche.engine.device.protocol import Message
from creche.engine.machine.gpus import Gpu


class Connect(Message, frozen=True):
    """The first message to the process that drives Ray."""

    size: int  # the number of ranks
    on_gpu: bool | None
    arguments: tuple[str, ...]  # to Python, to run a loader
    secret: str
    timeout_s: float
    num_workers: int = 1  # in all the replicas, for which a cluster of our own must have room
    address: str | None = None  # of the cluster that another replica's placer found or started


class Connected(Message, frozen=True):
    on_gpu: bool
    address: str | None = None


class Place(Message, frozen=True):
    ranks: tuple[int, ...]


class Seat(Message, frozen=True):
    """Where a rank's actor listens, or a loader that it has started."""

    host: str
    port: int
    gpu: Gpu | None


class Placed(Message, frozen=True):
    seats: tuple[Seat, ...]


class Hire(Message, frozen=True):
    """Asks an actor for a loader, which lives as long as this connection. The answer is its `Seat`."""

    files: tuple[str, ...]  # of the weights, which the node must have


class Inquire(Message, frozen=True):
    """Asks how that loader ended. The answer is `Reaped`."""
