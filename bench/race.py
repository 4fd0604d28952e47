"""Race creche against llama.cpp, vLLM, OpenVINO GenAI and the machine's limits: python bench/race.py [MODEL]...

It installs and starts every server itself. In each round they take turns at a preset, with the others frozen,
and the limits are measured just before creche's turn. A ratio is taken within a round, and shown as the
median and the range of the rounds. A peer that is under half as fast as the best runs only once.

Every server speculates on the presets of real text, and none does on the others.
"""

import json
import signal
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import click
import trio
from compare import spread
from limits import attends_plainly, open_probe
from peers import creche_command, folder_of, llama_command, openvino_command, vllm_command
from servers import open_server, take_turns

from creche.bench.presets import PRESETS
from creche.engine.models.recognition import read_model_config

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
ON_RANDOM_IDS, ON_TEXT = ("single", "prefill", "batch32", "shared16", "long"), ("edit", "agent")
RACED = ON_RANDOM_IDS + ON_TEXT
# llama.cpp divides its context between its slots, and no one length of n-gram is its best on both texts.
LLAMA_SETTINGS = {
    "long": {"num_slots": 1, "slot_length": 8192},
    "edit": {"ngrams": (12, 48)},
    "agent": {"ngrams": (3, 8)},
}
QUANTIZED = {"int8": "Q8_0", "int4": "Q4_0"}
PEERS = ("llama.cpp", "vLLM", "OpenVINO")
COLUMNS = ("creche", *PEERS, "limit")


async def start(stack, command):
    server = await stack.enter_async_context(open_server(command))
    server.signal(signal.SIGSTOP)
    return server


async def heat(servers, preset, num_rounds, probe=None):
    """Tokens a second in each round, by column."""
    rates = {name: [] for name in servers} | ({"limit": []} if probe else {})
    for _ in range(num_rounds * (1 if preset in ("batch32", "shared16") else 3)):  # the short ones are noisier
        if probe:
            rates["limit"].append(probe().tokens_per_s(preset))
        for name, rate in (await take_turns(servers, PRESETS[preset])).items():
            rates[name].append(rate)
        best = max(median(rates[name]) for name in servers if name != "creche")
        servers = {name: s for name, s in servers.items() if name == "creche" or median(rates[name]) > best / 2}
    return rates


async def start_all(stack, model, vllm_dtype, speculates):
    commands = {
        "creche": creche_command(model, speculates=speculates),
        "llama.cpp": llama_command(model, "f16"),
        "vLLM": vllm_command(model, vllm_dtype, speculates),
        "OpenVINO": openvino_command(model, speculates),
    }
    servers = {name: await start(stack, command) for name, command in commands.items()}
    click.echo("Started: " + ", ".join(f"{name} {s.start_s:.1f} s" for name, s in servers.items()), err=True)
    return servers


async def race(model, weights, presets, num_rounds, vllm_dtype, report):
    for kind, speculates in (ON_RANDOM_IDS, False), (ON_TEXT, True):
        if "16-bit" not in weights or not (chosen := [name for name in kind if name in presets]):
            continue
        async with AsyncExitStack() as stack:
            config = read_model_config(Path(folder_of(model)))
            probe = stack.enter_context(open_probe(config))
            has_limit = attends_plainly(config) and not speculates
            servers = await start_all(stack, model, vllm_dtype, speculates)
            click.echo(f"{probe().bytes_per_s / 1e9:.0f} GB/s, {probe().flops / 1e9:.0f} GFLOP/s", err=True)
            for preset in chosen:
                if settings := LLAMA_SETTINGS.get(preset):
                    servers["llama.cpp"] = await start(stack, llama_command(model, "f16", **settings))
                rates = await heat(servers, preset, num_rounds, probe if has_limit else None)
                report(model, "16-bit", preset, rates)
    for ours in (name for name in QUANTIZED if name in weights):
        async with AsyncExitStack() as stack:
            servers = {
                "creche": await start(stack, creche_command(model, "--quantization", ours)),
                "llama.cpp": await start(stack, llama_command(model, QUANTIZED[ours])),
            }
            for preset in (name for name in ("single", "prefill", "batch32") if name in presets):
                report(model, ours, preset, await heat(servers, preset, num_rounds))


def ratios(rates, name):
    return [ours / theirs for ours, theirs in zip(rates["creche"], rates.get(name, ()), strict=False)]


def best_peer(rates):
    return max((name for name in PEERS if name in rates), key=lambda name: median(rates[name]))


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option(
    "--weights", type=click.Choice(["16-bit", *QUANTIZED]), multiple=True, default=["16-bit", *QUANTIZED]
)
@click.option("--preset", "presets", type=click.Choice(RACED), multiple=True, default=RACED)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Three times as many for the short presets.")
@click.option("--vllm-dtype", default="float32", help="bfloat16 is faster on a CPU with bf16 instructions.")
@click.option(
    "--json", "json_path", type=click.Path(path_type=Path), help="Write every round here, for chart.py."
)
def main(models, weights, presets, rounds, vllm_dtype, json_path):
    results = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or frozen servers would be left behind

    def report(model, weights, preset, rates):
        cells = [f"{median(rates[name]):.0f}" if name in rates else "" for name in COLUMNS]
        over_limit = spread(ratios(rates, "limit"), 2) if "limit" in rates else ""
        row = [
            Path(model).name,
            weights,
            preset,
            *cells,
            spread(ratios(rates, best_peer(rates)), 2),
            over_limit,
        ]
        click.echo(f"| {' | '.join(row)} |")
        results.append({"model": Path(model).name, "weights": weights, "preset": preset, "rates": rates})
        if json_path:
            json_path.write_text(json.dumps(results))

    click.echo(f"| model | weights | preset | {' | '.join(COLUMNS)} | creche / best peer | creche / limit |")
    click.echo("|---" * (5 + len(COLUMNS)) + "|")
    for model in models or MODELS:
        trio.run(
            race,
            str(Path(model).resolve()) if Path(model).is_dir() else model,
            weights,
            presets,
            rounds,
            vllm_dtype,
            report,
        )


if __name__ == "__main__":
    main()
