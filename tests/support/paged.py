"""Attention over a paged cache, checked alike on every back end against a definition that has no cache."""

import attrs
import torch

from creche.kernels.ops import CAUSAL, Attention, Batch

EIGHT_BITS = torch.float8_e4m3fn, torch.float8_e5m2
SINKS = torch.tensor([2.5, -1.0, 200.0, -torch.inf])
SCALES = torch.tensor([[2**-8, 0.5], [4.0, 2**-15]])  # the smallest make some numbers too large for 8 bits


def saturated(x, dtype):
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


@attrs.frozen(eq=False, kw_only=True)
class PagedCase:
    """One row, in one layer's part of a store whose blocks hold three layers side by side."""

    length: int
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    block_size: int = 16
    rule: Attention = CAUSAL
    dtype: torch.dtype = torch.float32  # of the cache
    spoiled: tuple[int, int, float] | None = None  # a position, a column of its line, and what is there

    def tokens(self):
        width = (self.heads + 2 * self.kv_heads) * self.head_dim
        tokens = torch.randn(self.length, width, generator=torch.manual_seed(0)).half().float()
        if self.spoiled:
            tokens[self.spoiled[:2]] = self.spoiled[2]
        return tokens

    def expected(self):
        heads = self.tokens().double().view(self.length, -1, self.head_dim).transpose(0, 1)
        queries, stored = heads[: self.heads], heads[self.heads :].unflatten(0, (2, -1))
        scales = 1 if self.rule.kv_scales is None else self.rule.kv_scales[..., None, None]
        stored = saturated(stored.float() / scales, self.dtype).double() * scales
        keys, values = stored.repeat_interleave(self.heads // self.kv_heads, 1)
        back = torch.arange(self.length)[:, None] - torch.arange(self.length)
        seen = (back >= 0) & (back < (self.rule.window or self.length))
        weights = (queries @ keys.mT * (self.rule.scale or self.head_dim**-0.5)).exp() * seen
        totals = weights.sum(-1, keepdim=True)
        if self.rule.sinks is not None:
            totals += self.rule.sinks.double().exp()[:, None, None]
        return (weights / totals @ values).transpose(0, 1).flatten(1).float()

    def run(self, ops, stops, *, gives_back=False):
        """Each step ends at one of `stops`. If it `gives_back`, blocks behind the window become one of NaN."""
        count = -(-self.length // self.block_size)
        shape = count + 1, 3, 2, self.kv_heads, self.block_size, self.head_dim
        store = ops.empty(shape, self.dtype).fill_(torch.nan)
        cache, table = store[:, 1].movedim(0, 1), ops.place(torch.randperm(count)).int()
        sinks, scales = (x if x is None else ops.place(x) for x in (self.rule.sinks, self.rule.kv_scales))
        rule = attrs.evolve(self.rule, sinks=sinks, kv_scales=scales)
        tokens = ops.place(self.tokens()).to(ops.operand_dtype)
        out = ops.empty((self.length, self.heads * self.head_dim), ops.operand_dtype)
        for start, stop in zip([0, *stops], [*stops, self.length], strict=True):
            if gives_back:
                table[: max(start + 1 - self.rule.window, 0) // self.block_size] = count
            positions = ops.place(torch.arange(start, stop)).int()
            batch = Batch(positions, positions, torch.zeros_like(positions), table)
            ops.rope_and_store(tokens[start:stop], None, cache, batch, scales)
            ops.attend(out[start:stop], tokens[start:stop], cache, batch, rule)
        assert store[:, ::2].float().isnan().all(), "wrote to another layer"
        return out.float().cpu()


def check_rounding(ops, dtype):
    """Every number of 8 bits, every tie and its neighbours are stored and read as torch has them."""
    exact = torch.arange(256).byte().view(dtype).float()
    exact = exact[exact.isfinite()].sort().values
    ties = (exact[:-1] + exact[1:]) / 2
    values = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, torch.tensor([465, -62000, 3e38, 1e-30])])
    values = torch.nn.functional.pad(values, (0, 1024 - len(values))).view(1, -1)
    qkv, zero = ops.place(torch.cat([torch.zeros(1, 2048), values], 1)), ops.place(torch.zeros(1)).int()
    cache, out = ops.empty((2, 1, 4, 16, 256), dtype), ops.place(values * 0)
    ops.rope_and_store(qkv, None, cache, batch := Batch(zero, zero, zero, zero))
    ops.attend(out, qkv, cache, batch)
    assert torch.equal(out.cpu(), saturated(values, dtype).float())


def check_only_its_window_is_spoiled(ops, dtype, column, bad):
    """`column` is among the second KV head's keys (80 to 95) or values (112 to 127)."""
    case = PagedCase(length=12, dtype=dtype, rule=Attention(window=3))
    clean, got = case.run(ops, []), attrs.evolve(case, spoiled=(4, column, bad)).run(ops, [])
    assert got[4:7, 32:].isnan().any(1).all()
    got[4:7, 32:] = clean[4:7, 32:]
    torch.testing.assert_close(got, clean, atol=1e-5, rtol=0)
