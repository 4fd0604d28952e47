"""The targets of speed, against the card's own limits."""

from functools import partial
from statistics import median

import attrs
import trio

from creche import Sampling, events
from creche.engine.models.recognition import read_model_config
from creche.nursery import open_plain_nursery
from gpu.setting import model_folder, open_model, timed


def measure_card(device):
    """Bytes a second in a large copy, reads and writes together, and operations a second in a bf16 product."""
    import torch

    size = 8192 if device == "cuda" else 64
    a, b = (torch.randn(size, size, device=device).bfloat16() for _ in range(2))
    source, target = (torch.empty(8 * a.numel(), dtype=a.dtype, device=device) for _ in range(2))
    copy_s = timed(lambda: [target.copy_(source) for _ in range(20)], device) / 20
    return 2 * source.nbytes / copy_s, 2 * size**3 / (timed(lambda: [a @ b for _ in range(20)], device) / 20)


async def run_batch(engine, prompts, sampling):
    """The seconds that it took, each answer's tokens, and the median seconds of its largest steps."""
    steps, began = [], trio.current_time()
    with engine.observe(steps.append, only=[events.Stepped]):
        result = await engine.generate(prompts, sampling)
    most = max(step.num_rows for step in steps)
    step_s = median(step.duration_s for step in steps if step.num_rows == most)
    return trio.current_time() - began, [choice.token_ids for choice in result.choices], step_s


async def measure_rates(setting, folder, verdicts, deterministic):
    """Tokens a second, by workload."""
    greedy = Sampling(max_tokens=setting.answer, temperature=0, ignore_eos=True)
    crowd = [setting.tokens(3, seed) for seed in range(setting.crowd)]
    workloads = {
        "one stream": (crowd[:1], greedy, setting.answer),
        "prefill": ([setting.tokens(setting.prompt, 0)], attrs.evolve(greedy, max_tokens=1), setting.prompt),
        f"{setting.crowd} streams": (crowd, greedy, setting.crowd * setting.answer),
    }
    rates = {}
    # A made-up model repeats itself, so drafts would give it several tokens for each reading of its weights.
    async with open_model(setting, folder, deterministic=deterministic, speculation=False) as engine:
        for name, (prompts, sampling, num_tokens) in workloads.items():
            times, answers, _ = zip(
                *[await run_batch(engine, prompts, sampling) for _ in range(3)], strict=True
            )
            rates[name] = num_tokens / median(times)
            whole = all(len(tokens) == sampling.max_tokens for answer in answers for tokens in answer)
            same = not deterministic or answers[0] == answers[1] == answers[2]
            mode = "" if deterministic else " with --no-deterministic"
            verdicts.correct(whole and same, f"{name}{mode}: {rates[name]:,.0f} tokens/s")
        if deterministic:
            await measure_burdens(setting, engine, crowd, greedy)
    return rates


async def measure_burdens(setting, engine, crowd, greedy):
    """What sampling, and one long context, add to a crowd's step."""

    async def long_stream(task_status):
        prompt = setting.tokens(setting.long_context, 0)
        async with engine.stream(prompt, attrs.evolve(greedy, max_tokens=None)) as stream:
            await anext(stream)
            task_status.started()
            async for _ in stream:
                pass

    async def show(name, prompts, sampling):
        *_, step_s = await run_batch(engine, prompts, sampling)
        print(f"A step of {setting.crowd} rows, {name}: {1e3 * step_s:.2f} ms")

    await show("greedy", crowd, greedy)
    await show("with top-p", crowd, attrs.evolve(greedy, temperature=0.2, top_p=0.9))
    await show("with a repetition penalty", crowd, attrs.evolve(greedy, repetition_penalty=1.1))
    async with open_plain_nursery() as nursery:
        await nursery.start(long_stream)
        await show(f"one of {setting.long_context:,} tokens", crowd[1:], greedy)
        nursery.cancel_scope.cancel()


def check(setting, verdicts):
    with model_folder(setting) as folder:
        config = read_model_config(folder)
        ours, loose = (trio.run(partial(measure_rates, setting, folder, verdicts, on)) for on in (True, False))
    bytes_per_s, flops = measure_card(setting.device)  # last, since this process then keeps the memory
    print(f"The card: {bytes_per_s / 1e9:.0f} GB/s, {flops / 1e12:.0f} TFLOP/s in bf16")

    weights = config.num_layer_weights + config.vocab_size * config.hidden_size
    per_token = (
        config.num_layer_weights + config.num_layers * config.num_heads * config.head_dim * setting.prompt
    )
    bandwidth, arithmetic = (
        ours["one stream"] * 2 * weights / bytes_per_s,
        ours["prefill"] * 2 * per_token / flops,
    )
    cost = max(loose[name] / ours[name] - 1 for name in ours)
    verdicts.fast(bandwidth >= 0.8, f"one stream uses {bandwidth:.0%} of the bandwidth; the target is 80%")
    verdicts.fast(arithmetic >= 0.55, f"prefill uses {arithmetic:.0%} of the arithmetic; the target is 55%")
    verdicts.fast(cost < 0.15, f"determinism costs up to {cost:.0%}; the target is under 15%")
