"""vLLM's flags that are other ways to set our own options."""

import json
from collections.abc import Callable
from contextlib import suppress

import attrs

from creche.cli.findings import Findings
from creche.cli.values import BOOLEANS, NO_VALUE, Given, boolean, integer, json_object, number, only
from creche.engine.options import MAX_BATCHED_TOKENS

# The flag and value that each of the older `--task`s has become.
TASKS = {
    "auto": ("--runner", "auto"),
    "generate": ("--runner", "generate"),
    "embed": ("--convert", "embed"),
    "embedding": ("--convert", "embed"),
    "classify": ("--convert", "classify"),
    "score": ("--runner", "pooling"),
}


@attrs.frozen
class Translation:
    meaning: str  # for docs/flags.md
    apply: Callable[[list[str], Given], None]  # edits the other flags, or raises ValueError


def _override(key: str, parse: Callable[[str], object]) -> Translation:
    def apply(values: list[str], given: Given) -> None:
        if values not in NO_VALUE:
            value, others = parse(only(values)), given.get("--hf-overrides", [""])
            with suppress(ValueError):  # a bad --hf-overrides stays as it is, to be reported under its own name
                overrides = {} if others in NO_VALUE else json_object(only(others))
                given["--hf-overrides"] = [json.dumps(overrides | {key: value})]

    return Translation(f"Sets `{key}` in `--hf-overrides`", apply)


def _ceiling(option: str) -> Translation:
    def apply(values: list[str], given: Given) -> None:
        limit = integer(only(values))
        with suppress(ValueError):
            given[option] = [str(min(limit, integer(only(given.get(option, values)))))]

    return Translation(f"Sets `{option}`, unless that is lower", apply)


def _enable_reasoning(values: list[str], given: Given) -> None:
    if not boolean(values):
        given.setdefault("--reasoning-parser", ["none"])


def _enable_log_requests(values: list[str], given: Given) -> None:
    given.setdefault("--disable-log-requests", [str(not boolean(values))])


def _replicas_backend(values: list[str], given: Given) -> None:
    if only(values) not in ("mp", "ray"):
        raise ValueError("must be mp or ray")
    # Without replicas it asks for nothing.
    if values == ["ray"] and given.get("--data-parallel-size", ["1"]) != ["1"]:
        given["--distributed-executor-backend"] = values


def _task(values: list[str], given: Given) -> None:
    if only(values) not in TASKS:
        raise ValueError(f"must be one of {', '.join(TASKS)}")
    name, value = TASKS[only(values)]
    given.setdefault(name, [value])


def _pooler_config(values: list[str], given: Given) -> None:
    given.setdefault("--pooler-config", values)


TRANSLATIONS = {
    "--task": Translation("Sets `--runner` or `--convert`", _task),
    "--override-pooler-config": Translation("An older name of `--pooler-config`", _pooler_config),
    "--data-parallel-backend": Translation(
        "With replicas, `ray` sets `--distributed-executor-backend`", _replicas_backend
    ),
    "--rope-scaling": _override("rope_scaling", json_object),
    "--rope-theta": _override("rope_theta", number),
    "--max-num-active-seqs": _ceiling("--max-num-seqs"),
    "--max-num-scheduled-tokens": _ceiling("--max-num-batched-tokens"),
    "--enable-reasoning": Translation(
        "Reasoning is split off by default. Turned off, it is `--reasoning-parser none`", _enable_reasoning
    ),
    "--enable-log-requests": Translation("The opposite of `--disable-log-requests`", _enable_log_requests),
}
NAMES = tuple(TRANSLATIONS)
SWITCHES = {"--enable-reasoning", "--enable-log-requests"}


def translate(given: Given, findings: Findings) -> Given:
    given = dict(given)
    _lift_reasoning_parser(given)
    for name, translation in TRANSLATIONS.items():
        if name in given:
            try:
                translation.apply(given.pop(name), given)
            except ValueError as error:
                findings.mistake(f"{name} {error}")
    _drop_defaults(given)
    _cap_step(given, findings)
    return given


def _lift_reasoning_parser(given: Given) -> None:
    """Two of vLLM's JSON flags can name the parser too. As there, the flag of that name wins."""
    for name in ("--structured-outputs-config", "--reasoning-config"):
        with suppress(ValueError):  # lacking.py reports bad JSON
            fields = json_object(only(given.get(name, [])))
            if parser := fields.pop("reasoning_parser", None):
                given.setdefault("--reasoning-parser", [str(parser)])
                given[name] = [json.dumps(fields)]
                if not fields:
                    del given[name]


def _drop_defaults(given: Given) -> None:
    """Leave out the flags whose values are vLLM's ways to ask for what creche does without them."""
    if " ".join(given.get("--max-model-len", ())).lower() in ("auto", "-1"):
        del given["--max-model-len"]
    # With no token after it, the flag means the one that `hf auth login` stored.
    if " ".join(given.get("--hf-token", ())).lower() in ("", "none", *BOOLEANS):
        given.pop("--hf-token", None)


def _cap_step(given: Given, findings: Findings) -> None:
    """Recipes often set a step's limit to the whole context. Smaller steps keep that limit too."""
    name = "--max-num-batched-tokens"
    with suppress(ValueError):
        if integer(only(given.get(name, []))) > MAX_BATCHED_TOKENS:
            given[name] = [str(MAX_BATCHED_TOKENS)]
            findings.notices.append(f"{name} is lowered to {MAX_BATCHED_TOKENS}, the most that a step holds")
