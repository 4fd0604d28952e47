from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from creche.engine.memory.lease import Lease
from creche.engine.memory.pool import BlockPool, Forecast
from creche.engine.memory.prefix import PrefixKeys

NUM_BLOCKS = 6
KEYS = st.sampled_from([bytes([i]) for i in range(8)])


class PoolMachine(RuleBasedStateMachine):
    """Checks the pool and its cache against a plain record of who holds what, and of what each block holds."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(NUM_BLOCKS)
        self.holders = []  # (lease, its blocks); a lease stands once for its owner and once for each borrower
        self.owned = []
        self.keys = {}  # block: key
        self.idle = []  # cached blocks, oldest first

    def held(self):
        return Counter(block for lease in dict.fromkeys(self.holders) for block in lease.blocks)

    @rule(keys=st.lists(KEYS, max_size=2, unique=True), num_new=st.integers(0, 3))
    def take(self, keys, num_new):
        hits = self.pool.find(keys)
        assert [self.keys[block] for block in hits] == keys[: len(hits)]
        assert len(hits) == len(keys) or keys[len(hits)] not in self.keys.values()
        unavailable = set(self.held()) | set(hits)
        assert Forecast(self.pool, hits).num_available == NUM_BLOCKS - len(unavailable)
        if num_new > NUM_BLOCKS - len(unavailable):
            return
        num_evicted = max(num_new - self.pool.counts().free, 0)
        lease = Lease(self.pool)
        lease.begin([0], [hits])
        lease.extend([len(hits) + num_new])
        new = set(lease.blocks[len(hits) :])
        assert len(new) == num_new and not new & unavailable
        self.idle = [block for block in self.idle if block not in hits]
        assert new & set(self.idle) == set(self.idle[:num_evicted])
        for block in self.idle[:num_evicted]:
            del self.keys[block]
        del self.idle[:num_evicted]
        self.holders.append(lease)
        self.owned.append(lease)

    @precondition(lambda self: self.held())
    @rule(data=st.data(), key=KEYS)
    def publish(self, data, key):
        block = data.draw(st.sampled_from(sorted(self.held())))
        self.pool.publish(block, key)
        if key not in self.keys.values():
            self.keys.setdefault(block, key)

    @precondition(lambda self: self.owned)
    @rule(data=st.data())
    def borrow(self, data):
        lease = data.draw(st.sampled_from(self.owned))
        lease.borrow()
        self.holders.append(lease)

    @precondition(lambda self: self.holders)
    @rule(data=st.data(), as_owner=st.booleans())
    def let_go(self, data, as_owner):
        lease = data.draw(st.sampled_from(self.holders))
        blocks = list(lease.blocks)
        forecast = Forecast(self.pool)
        self.holders.remove(lease)
        if lease not in self.holders:
            forecast.release(blocks)
        if lease in self.owned and (as_owner or lease not in self.holders):
            self.owned.remove(lease)
            lease.close()
        else:
            lease.give_back()
        assert lease.blocks == (blocks if lease in self.holders else [])
        assert self.pool.num_available == forecast.num_available
        self.idle += [block for block in reversed(blocks) if block in self.keys and block not in self.held()]

    @rule()
    def forget(self):
        self.pool.forget()
        self.keys, self.idle = {}, []

    @invariant()
    def every_block_is_in_one_state(self):
        counts, held = self.pool.counts(), self.held()
        assert (counts.held, counts.cached) == (len(held), len(self.idle))
        assert counts.free + counts.cached + counts.held == counts.total
        assert all(self.pool.references(block) == held[block] for block in range(NUM_BLOCKS))


TestPool = PoolMachine.TestCase


def test_a_key_covers_the_salt_and_the_whole_prefix():
    def second_key(token_ids, salt=b""):
        return PrefixKeys(token_ids, 2, salt)[1]

    assert second_key([1, 2, 3, 4]) == second_key([1, 2, 3, 4, 9])
    others = [second_key([0, 2, 3, 4]), second_key([1, 2, 3, 5]), second_key([1, 2, 3, 4], b"x")]
    assert len({second_key([1, 2, 3, 4]), *others}) == 4
