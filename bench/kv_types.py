"""The speed of each `--kv-cache-dtype` over that of `auto`: python bench/kv_types.py [MODEL]

The types take turns, a step at a time, at one long prompt and then at decoding.
"""

import statistics
import time

import click
from race import MODELS

import creche
from creche.engine.device.protocol import Opening, Recipe
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.worker.backlog import ReadyRow
from creche.engine.worker.messages import Assignment
from creche.engine.worker.model import load_model
from creche.engine.worker.runner import Runner

KV_TYPES = ("auto", "fp8", "fp8_e5m2")
CHUNK, DECODED = 256, 100


def runner_of(model, num_blocks, **settings):
    options = creche.Options(**settings, use_tqdm_on_load=False)
    checkpoint = find_checkpoint(model, options)
    files = tuple(map(str, checkpoint.files))
    return Runner(load_model(Assignment(checkpoint.config, files, options, num_blocks)))


@click.command(help=__doc__)
@click.argument("model", default=MODELS[0])
@click.option(
    "--chunks", type=click.IntRange(1), default=31, help=f"The prompt's length, in {CHUNK}s of tokens."
)
def main(model, chunks):
    length = chunks * CHUNK
    tokens, blocks = list(range(1000, 1000 + length + DECODED)), range((length + DECODED) // 16 + 1)
    opening = Opening(0, tuple(tokens), Recipe(max_length=len(tokens) + 1))
    runners = {name: runner_of(model, len(blocks), kv_cache_dtype=name) for name in KV_TYPES}

    def seconds(runner, start, count):
        ids, began = tokens[start : start + count], time.perf_counter()
        runner.run([ReadyRow(opening=opening, start=start, token_ids=ids, block_table=blocks, samples=False)])
        runner.logits([count - 1])
        return time.perf_counter() - began

    def take_turns(starts, count):
        return zip(
            *([seconds(runner, start, count) for runner in runners.values()] for start in starts), strict=True
        )

    prompts = [sum(times) for times in take_turns(range(0, length, CHUNK), CHUNK)]
    steps = [statistics.median(times) for times in take_turns(range(length, len(tokens)), 1)]
    for name, prompt_s, step_s in zip(KV_TYPES, prompts, steps, strict=True):
        click.echo(f"{name}: prompt {prompts[0] / prompt_s:.2f}, decoding {steps[0] / step_s:.2f}")


if __name__ == "__main__":
    main()
