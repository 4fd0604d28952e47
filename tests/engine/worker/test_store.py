import pytest

from creche.engine.device.protocol import Copy
from creche.engine.models.caches.groups import CacheGroups
from creche.engine.models.caches.specs import KvSpec, StateSpec

pytestmark = pytest.mark.slow

WIDE, NARROW, EMPTY = KvSpec(4, 8, "float32"), KvSpec(1, 2, "bfloat16"), KvSpec(0, 8, "float32")


def store_of(specs, groups):
    import torch

    from creche.engine.worker.store import KvStore

    def allocate(shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    return KvStore(specs, groups, 2, num_blocks=3, num_host_blocks=2, on_device=allocate, on_host=allocate)


def move_block_0_to_2(store):
    for copy in Copy(to_host=True, sources=[0], targets=[1]), Copy(to_host=False, sources=[1], targets=[2]):
        for source, target in store.pairs(copy):
            target.copy_(source)


def test_layers_with_different_caches_each_get_their_own_and_are_swapped_together():
    store = store_of((WIDE, NARROW, WIDE), CacheGroups(("all",), (0, 0, 0)))
    assert [(layer.shape[2:], str(layer.dtype)) for layer in store.layers] == [
        ((4, 2, 8), "torch.float32"),
        ((1, 2, 2), "torch.bfloat16"),
        ((4, 2, 8), "torch.float32"),
    ]
    before = [layer.uniform_().clone() for layer in store.layers]
    assert not before[0].equal(before[2])
    move_block_0_to_2(store)
    assert all(layer.equal(old[:, [0, 1, 0, 3]]) for layer, old in zip(store.layers, before, strict=True))


def test_a_block_holds_the_layers_of_whichever_table_has_it():
    specs = WIDE, StateSpec(30), NARROW, StateSpec(30), EMPTY
    store = store_of(specs, CacheGroups(("all", "state"), (0, 1, 0, 1, 0)))
    assert [layer.shape for layer in store.layers] == [spec.shape(4, 2) for spec in specs]
    wide, first, narrow, second, _ = store.layers
    parts = wide[:, 0], narrow[:, 0], first[1], second[1]
    before = [part.uniform_().clone() for part in parts]
    move_block_0_to_2(store)
    assert all(part.equal(old) for part, old in zip(parts, before, strict=True))
    assert wide[:, 2].equal(before[0]) and narrow[:, 2].equal(before[1])
