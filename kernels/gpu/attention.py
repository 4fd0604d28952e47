"""Paged attention, for prompts and single tokens alike.

A context is cut into splits of a fixed size at fixed positions. Each gets an online softmax of its own, over
tiles that are also at fixed positions, and they are merged in order. A tile of queries usually stays with one
program, which merges as it goes. If its context is over a fair share of the step's work it is *spread*: each
split goes to another program, and `merge` follows. Both ways take the same arithmetic, and the compiler is not
allowed to fuse any of it.

A softmax under way is a *state*: the top score, the total weight and the weighted values. States wait in
*slots* of scratch memory, each with room for one token. Every token has one, and then come those of the spread
tokens' first splits, those of their second splits, and so on. So a tile's states always lie together.
"""

import triton
import triton.language as tl

from creche.kernels.gpu.eight_bits import widened
from creche.kernels.gpu.per_token import cache_offset

# The maximum of no scores. It is finite, so that merging an empty split changes nothing.
NOTHING = tl.constexpr(-1e30)


@triton.jit
def _splits_of(positions, table_starts, token, num_tokens, SPLIT: tl.constexpr, TOKENS: tl.constexpr):
    """For each token, its context's number of splits, and whether it is the first of a tile of queries."""
    real = token < num_tokens
    position, table_start = tl.load(positions + token, real, 0), tl.load(table_starts + token, real, 0)
    begins_row = tl.load(table_starts + token - 1, real & (token > 0), -1) != table_start
    return tl.where(real, position // SPLIT + 1, 0), real & (begins_row | (position % TOKENS == 0))


@triton.jit(do_not_specialize=["num_tokens", "max_slots", "num_sharers"])
def plan_attention(
    plan,  # out: the numbers of items and of spread tokens; each token's first slot or -1; the items
    positions,
    table_starts,
    num_tokens,
    max_slots,  # for spread tokens
    num_sharers,  # the programs for each KV head that the GPU runs at once
    SPLIT: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Lists a step's items of work, once for all layers. Each is a tile's first token, and a split or -1."""
    work, longest = 0, 0
    for start in range(0, num_tokens, BLOCK):
        splits, leads = _splits_of(
            positions, table_starts, start + tl.arange(0, BLOCK), num_tokens, SPLIT, TOKENS
        )
        work, longest = work + tl.sum(tl.where(leads, splits, 0)), tl.maximum(longest, tl.max(splits))
    share, needed = tl.maximum(work // num_sharers, 1), max_slots + 1
    while needed > max_slots:  # spread only the longest, if the slots are too few for all
        needed = 0
        for start in range(0, num_tokens, BLOCK):
            splits = _splits_of(
                positions, table_starts, start + tl.arange(0, BLOCK), num_tokens, SPLIT, TOKENS
            )[0]
            needed += tl.sum(tl.where(splits > share, longest, 0))
        share = tl.where(needed > max_slots, 2 * share, share)

    num_spread, num_items = 0, 0
    for start in range(0, num_tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        splits, leads = _splits_of(positions, table_starts, token, num_tokens, SPLIT, TOKENS)
        spread = splits > share
        slot = num_tokens + num_spread + tl.cumsum(spread.to(tl.int32), 0) - 1
        tl.store(plan + 2 + token, tl.where(spread, slot, -1), token < num_tokens)
        items = tl.where(leads, tl.where(spread, splits, 1), 0)
        listed = plan + 2 + num_tokens + 2 * (num_items + tl.cumsum(items, 0) - items)
        for split in range(tl.max(items, 0)):
            tl.store(listed + 2 * split, token, split < items)
            tl.store(listed + 2 * split + 1, tl.where(spread, split, -1), split < items)
        num_spread, num_items = num_spread + tl.sum(spread.to(tl.int32)), num_items + tl.sum(items)
    tl.store(plan, num_items)
    tl.store(plan + 1, num_spread)


@triton.jit
def _merged(top, total, sums, next_top, next_total, next_sums):
    both = tl.maximum(top, next_top)
    ours, theirs = tl.exp(top - both), tl.exp(next_top - both)
    return both, total * ours + next_total * theirs, sums * ours[:, None] + next_sums * theirs[:, None]


@triton.jit
def _output(top, total, sums, sinks, head, live, kv_scales, value_head):
    if sinks is not None:  # one that dwarfs every score makes the total infinite, and the output rightly zero
        total += tl.exp(tl.load(sinks + head, live, 0.0) - top)
    if kv_scales is not None:
        sums *= tl.load(kv_scales + value_head)
    return sums / total[:, None]


@triton.jit
def _slot(states, num_slots, kv_head, slot, GROUP_BLOCK: tl.constexpr, BD: tl.constexpr):
    return states + (kv_head.to(tl.int64) * num_slots + slot) * GROUP_BLOCK * (BD + 4)


@triton.jit
def _load_state(slot, live, ROWS: tl.constexpr, BD: tl.constexpr):
    state = slot + tl.arange(0, ROWS) * (BD + 4)
    sums = tl.load(state[:, None] + tl.arange(0, BD)[None, :], live[:, None], 0.0)
    return tl.load(state + BD, live, NOTHING), tl.load(state + BD + 1, live, 0.0), sums


@triton.jit
def _tile_length(positions, table_starts, leader, num_tokens, TOKENS: tl.constexpr):
    """A tile ends with its row, or at a multiple of TOKENS. So all its tokens have the same splits."""
    offset, first = tl.arange(0, TOKENS), tl.load(positions + leader)
    follows = (leader + offset < num_tokens) & (first % TOKENS + offset < TOKENS)
    follows &= tl.load(table_starts + leader + offset, follows, -1) == tl.load(table_starts + leader)
    follows &= tl.load(positions + leader + offset, follows, -1) == first + offset
    return tl.sum(follows.to(tl.int32))


@triton.jit
def _horizon(position, window):
    # The first position that a token sees.
    return tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)


@triton.jit(do_not_specialize=["num_tokens", "num_slots", "window"])
def attend(
    out,
    states,  # fp32 [KV_HEADS, num_slots, GROUP_BLOCK, BD + 4]: weighted values, top score, total, padding
    plan,
    qkv,
    keys,
    values,
    block_stride,
    positions,
    table_starts,
    tables,
    num_tokens,
    num_slots,
    window,
    scale,
    soft_cap,
    sinks,
    kv_scales,
    LINE_HEADS: tl.constexpr,  # in each line of `qkv`, which starts with the queries
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPLIT: tl.constexpr,
    CAPPED: tl.constexpr,
    FP8: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
):
    """A tile of queries is up to TOKENS tokens of one row, times the heads that share a KV head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = BM // GROUP_BLOCK
    kv_head, num_items = tl.program_id(0), tl.load(plan)
    if kv_scales is not None:
        scale *= tl.load(kv_scales + kv_head)
    # Hoisting addresses out of these two loops would spill registers.
    for turn in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        item = plan + 2 + num_tokens + 2 * (num_items - 1 - turn)  # from the end, where a prompt's longest are
        leader, own_split = tl.load(item).to(tl.int64), tl.load(item + 1)
        first, table_start = tl.load(positions + leader), tl.load(table_starts + leader)
        stop = first + _tile_length(positions, table_starts, leader, num_tokens, TOKENS)
        offset, member, d = tl.arange(0, BM) // GROUP_BLOCK, tl.arange(0, BM) % GROUP_BLOCK, tl.arange(0, BD)
        position, start = first + offset, _horizon(first, window)
        live, horizon = (position < stop) & (member < GROUP), _horizon(position, window)
        inside = live[:, None] & (d < DIM)[None, :]
        query = qkv + (leader * LINE_HEADS + kv_head * GROUP) * DIM
        queries = tl.load(query + (((offset * LINE_HEADS + member) * DIM)[:, None] + d[None, :]), inside, 0.0)

        first_split, last_split = start // SPLIT, (stop - 1) // SPLIT
        slot = leader
        if own_split >= 0:  # a split that is behind the window gets an empty range
            slot = tl.load(plan + 2 + leader).to(tl.int64) + own_split * tl.load(plan + 1)
            first_split, last_split = tl.maximum(first_split, own_split), own_split
        for split in tl.range(first_split, last_split + 1, disable_licm=True):
            top, total = tl.full((BM,), NOTHING, tl.float32), tl.zeros((BM,), tl.float32)
            sums = tl.zeros((BM, BD), tl.float32)
            for tile in range(
                tl.maximum(split * SPLIT, start) // BN, tl.cdiv(tl.minimum((split + 1) * SPLIT, stop), BN)
            ):
                p = tile * BN + tl.arange(0, BN)
                # Before the window and past the row's end lies others' KV, which must not be read.
                ours = (p >= start) & (p < stop)
                at = cache_offset(
                    tables + table_start, p.to(tl.uint32), ours, kv_head, block_stride, BLOCK_SIZE, DIM
                )
                at, known = at[:, None] + d[None, :], ours[:, None] & (d < DIM)[None, :]
                k = widened(tl.load(keys + at, known, 0), queries.dtype, FP8)
                scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
                if CAPPED:
                    scores = soft_cap * (2.0 * tl.sigmoid(2.0 * scores / soft_cap) - 1.0)
                seen = (p[None, :] <= position[:, None]) & (p[None, :] >= horizon[:, None])
                scores = tl.where(seen, scores, float("-inf"))
                higher = tl.maximum(top, tl.max(scores, 1))
                kept, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
                top, total = higher, total * kept + tl.sum(weights, 1)
                v = widened(tl.load(values + at, known, 0), queries.dtype, FP8)
                sums = tl.dot(weights.to(v.dtype), v, sums * kept[:, None], input_precision="ieee")

            # The state so far waits in its slot, since registers have no room for two.
            own = _slot(states, num_slots, kv_head, slot, GROUP_BLOCK, BD)
            if split > first_split:
                old_top, old_total, old_sums = _load_state(own, live, BM, BD)
                top, total, sums = _merged(old_top, old_total, old_sums, top, total, sums)
            if (own_split < 0) & (split == last_split):
                target = out + (leader * HEADS + kv_head * GROUP) * DIM
                head = kv_head * GROUP + member
                attended = _output(top, total, sums, sinks, head, live, kv_scales, KV_HEADS + kv_head)
                line = ((offset * HEADS + member) * DIM)[:, None] + d[None, :]
                tl.store(target + line, attended.to(out.dtype.element_ty), inside)
            else:
                tl.debug_barrier()  # other threads may still be loading the old state
                state = own + tl.arange(0, BM) * (BD + 4)
                tl.store(state[:, None] + d[None, :], sums, live[:, None])
                tl.store(state + BD, top, live)
                tl.store(state + BD + 1, total, live)
                tl.debug_barrier()


@triton.jit(do_not_specialize=["num_slots", "window"])
def merge(
    out,
    states,
    plan,
    positions,
    num_slots,
    window,
    sinks,
    kv_scales,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    BD: tl.constexpr,
):
    """Merges the splits of the heads that share a KV head, for one token, if it was spread."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, num_spread, position = tl.load(plan + 2 + token), tl.load(plan + 1), tl.load(positions + token)
    if slot < 0:
        return
    member, d = tl.arange(0, GROUP_BLOCK), tl.arange(0, BD)[None, :]
    top, total = tl.full((GROUP_BLOCK,), NOTHING, tl.float32), tl.zeros((GROUP_BLOCK,), tl.float32)
    sums = tl.zeros((GROUP_BLOCK, BD), tl.float32)
    for split in tl.range(_horizon(position, window) // SPLIT, position // SPLIT + 1, loop_unroll_factor=4):
        own = _slot(states, num_slots, kv_head, slot + split * num_spread, GROUP_BLOCK, BD)
        next_top, next_total, next_sums = _load_state(own, member < GROUP, GROUP_BLOCK, BD)
        top, total, sums = _merged(top, total, sums, next_top, next_total, next_sums)
    kv_heads, head, live = tl.num_programs(1), kv_head * GROUP + member, member < GROUP
    attended = _output(top, total, sums, sinks, head, live, kv_scales, kv_heads + kv_head)
    target = out + (token * kv_heads * GROUP + head[:, None]) * DIM + d
    tl.store(target, attended.to(out.dtype.element_ty), live[:, None] & (d < DIM))
