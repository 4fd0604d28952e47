"""The weights and the adapter that an answer comes from. Each is known by its content, never by its name."""

import attrs


@attrs.frozen
class WeightsId:
    source: str  # the hub name or the folder
    digest: str
    version: int = 0  # counts updates. KV does not outlive one, even if the old weights come back


@attrs.frozen(eq=False, kw_only=True)
class Adapter:
    """A LoRA adapter, read and checked. It is kept in memory, so its files are never needed again."""

    source: str
    digest: str
    rank: int
    # What a device is sent, in order, to fill a slot. Each is small enough to go between two steps.
    pieces: tuple[bytes, ...] = attrs.field(repr=False)
