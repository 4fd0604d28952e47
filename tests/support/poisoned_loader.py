"""A loader whose workers run a model that fails on any row holding token 262, in the way argv names."""

import os
import sys
import time

import torch

from creche.engine.processes import loader
from creche.engine.worker import sampler
from creche.engine.worker.runner import Runner

POISON, EFFECT = 262, sys.argv[1]


class PoisonedRunner(Runner):
    def forward(self, rows):
        if any(row.opening.token_ids[0] == POISON and row.start <= 12 < row.stop for row in rows):
            if EFFECT == "raise":
                raise RuntimeError("poison")
            if EFFECT == "allocate":
                self._decoder.ops.empty((2**60,), torch.uint8)
            if EFFECT == "stray":  # a kernel reads far outside the embedding
                far = torch.full((1,), 2**31 - 1, dtype=torch.int32, device="cuda")
                self._decoder.ops.embed(self._activations.hidden[:1], self._decoder.embedding, far)
            if EFFECT == "stall":  # a kernel that outlasts the step's timeout
                torch.cuda._sleep(10**10)
            if EFFECT == "hang":
                time.sleep(1000)
            if EFFECT == "die":
                os.abort()
            if EFFECT == "nan":
                (row,) = [row for row in rows if row.opening.token_ids[0] == POISON]
                for cache in self.store.layers:
                    cache[:, row.block_table[0]] = torch.nan
        super().forward(rows)

    def _launch(self, instruction):
        if (
            EFFECT == "follower"
            and self._model.group.rank
            and (POISON, 1) in zip(instruction.token_ids, instruction.positions, strict=True)
        ):
            raise MemoryError
        super()._launch(instruction)


def score(logits, normalizer, token_id, num_top, real=sampler._score):
    return real(logits, normalizer, token_id, num_top) if (EFFECT, num_top) != ("sampler", 7) else 1 / 0


sampler._score = score
loader.main(PoisonedRunner)
