"""Probes: tiny built-in requests. A restarted device must pass one before it runs any real request."""

from collections.abc import Sequence

from creche.engine.device.protocol import DeviceInfo, Opening, Readout, Recipe, Row, RowResult, Step

# The usual probe: one greedy token. Each probe has an id that no real residency can have.
CANARY = Opening(residency_id=-1, token_ids=(0,), recipe=Recipe(max_length=2))
# A fuller probe, which reads KV back, samples at random and feeds its token forward. It is used when the device
# fails again without having given any request a token. Such a device might pass the canary and fail all real
# work, so that every request would look like poison.
REHEARSAL = Opening(
    residency_id=2**62, token_ids=(0, 1), recipe=Recipe(temperature=1.0, top_p=0.9, max_length=4)
)
POOLING = Opening(residency_id=-2, token_ids=(0,), recipe=Recipe(max_length=2, readout=Readout(whole=True)))
PROBES = {probe.residency_id: probe for probe in (CANARY, REHEARSAL, POOLING)}


def probes_for(device: DeviceInfo, max_length: int) -> tuple[Opening, Opening]:
    """The usual probe and the fuller one."""
    if device.pools:
        return POOLING, POOLING
    return CANARY, REHEARSAL if REHEARSAL.recipe.max_length <= max_length else CANARY


def num_positions(probe: Opening) -> int:
    return probe.recipe.max_length - 1


def steps_of(probe: Opening, blocks: Sequence[int]) -> list[Step]:
    """The probe's steps. Each has one token, so that none can fail for being too large."""
    first = Step(rows=(Row(probe.residency_id, start=0, stop=1, new_blocks=tuple(blocks)),), openings=(probe,))
    rest = [
        Step(rows=(Row(probe.residency_id, start=at, stop=at + 1),)) for at in range(1, num_positions(probe))
    ]
    return [first, *rest]


def has_passed(results: Sequence[RowResult]) -> bool:
    """Whether the probe has ended. A row's error, such as NaN logits, passes too: the device survived."""
    return any(result.finish_reason or result.error for result in results)
