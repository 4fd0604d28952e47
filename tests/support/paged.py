"""Attention over a paged cache, checked alike on every back end against a definition that has no cache."""

import attrs
import torch

from creche.kernels.ops import CAUSAL, Attention, Batch


@attrs.frozen(eq=False, kw_only=True)
class PagedCase:
    """One row, in one layer's part of a store whose blocks hold three layers side by side."""

    length: int
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    block_size: int = 16
    rule: Attention = CAUSAL

    def tokens(self):
        width = (self.heads + 2 * self.kv_heads) * self.head_dim
        return torch.randn(self.length, width, generator=torch.manual_seed(0)).half().float()

    def expected(self):
        heads = self.tokens().double().view(self.length, -1, self.head_dim).transpose(0, 1)
        queries, *halves = heads.split([self.heads, self.kv_heads, self.kv_heads])
        keys, values = (half.repeat_interleave(self.heads // self.kv_heads, 0) for half in halves)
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
        store = ops.empty(shape, ops.operand_dtype).fill_(torch.nan)
        cache, table = store[:, 1].movedim(0, 1), ops.place(torch.randperm(count)).int()
        sinks = None if self.rule.sinks is None else ops.place(self.rule.sinks)
        tokens = ops.place(self.tokens()).to(ops.operand_dtype)
        out = ops.empty((self.length, self.heads * self.head_dim), ops.operand_dtype)
        for start, stop in zip([0, *stops], [*stops, self.length], strict=True):
            if gives_back:
                table[: max(start + 1 - self.rule.window, 0) // self.block_size] = count
            positions = ops.place(torch.arange(start, stop)).int()
            batch = Batch(positions, positions, torch.zeros_like(positions), table)
            ops.rope_and_store(tokens[start:stop], None, cache, batch)
            ops.attend(out[start:stop], tokens[start:stop], cache, batch, attrs.evolve(self.rule, sinks=sinks))
        assert store[:, ::2].isnan().all(), "wrote to another layer"
        return out.float().cpu()


SINKS = torch.tensor([2.5, -1.0, 200.0, -torch.inf])
