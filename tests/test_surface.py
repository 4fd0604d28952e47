"""The released surface, which every later release must keep: tests/surface.txt has a line for each part of it.

After adding to the surface, run `PYTHONPATH=tests python tests/test_surface.py`. It only ever adds lines.
"""

import inspect
from pathlib import Path
from typing import get_args

import attrs
import trio
from prometheus_client.parser import text_string_to_metric_families

import creche
import creche.fuzz
from creche.cli import main, vllm_flags
from creche.cli.spelling import SHORT
from creche.http.app import create_app
from support.servers import simulated_server

PINNED = Path(__file__).with_name("surface.txt")
# Their constructors are not public.
MADE_BY_THE_ENGINE = (creche.Engine, creche.Stream, creche.BlockingStream, creche.ChatStream)


def parameters(name, function):
    """A positional parameter's line has its place, so that a new one can only go last."""
    yield f"{name}{' is async' * inspect.iscoroutinefunction(function)}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = parameter.default
        shown = "..." if callable(default) or default is attrs.NOTHING else repr(default)
        yield (
            f"{name}({parameter.name}{f'={shown}' * (default is not parameter.empty)}) "
            + (
                f"at {place}"
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                else parameter.kind.description
            )
        )


def members(name, kind):
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__ if issubclass(base, Exception))
    if kind not in MADE_BY_THE_ENGINE and inspect.isfunction(kind.__init__):
        yield from parameters(name, kind)
    for key, member in vars(kind).items():
        if not key.startswith("_"):
            yield from parameters(f"{name}.{key}", member) if inspect.isfunction(member) else [f"{name}.{key}"]


def nested_fields(name, kind, seen=()):
    """Of the values that a public one holds, such as `Status.workers`."""
    for field in attrs.fields(kind) if attrs.has(kind) and kind not in seen else ():
        yield f"{name}.{field.name}"
        for inner in (field.type, *get_args(field.type)):
            yield from (
                nested_fields(f"{name}.{field.name}", inner, (*seen, kind)) if isinstance(inner, type) else ()
            )


def python_names():
    events = [kind.__name__ for kind in creche.events.Event.__args__] + ["Event", "Observer"]
    for prefix, module, names in [
        ("creche", creche, creche.__all__),
        ("creche.events", creche.events, events),
        ("creche.aio", creche.aio, ["open_engine"]),
        ("creche.fuzz", creche.fuzz, creche.fuzz.__all__),
    ]:
        for name, value in [(f"{prefix}.{name}", getattr(module, name)) for name in names]:
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif isinstance(value, type):
                yield from members(name, value)
                yield from nested_fields(name, value)


def flags():
    for name, command in main.commands.items():
        yield from (f"flag {name} {flag}" for p in command.params for flag in (*p.opts, *p.secondary_opts))
    yield from (f"flag serve {flag}" for flag in (*SHORT, *vllm_flags.NAMES))


async def routes_and_metrics():
    async with simulated_server() as server:
        rules = create_app(server.service).url_map.iter_rules()
        families = text_string_to_metric_families((await server.client.get("/metrics")).text)
    return [
        *(f"route {method} {rule.rule}" for rule in rules for method in rule.methods - {"HEAD", "OPTIONS"}),
        *(
            f"metric {sample.name} {family.type} {sorted(sample.labels)}"
            for family in families
            for sample in family.samples
            if sample.name.startswith(("vllm:", "creche:")) and not sample.name.endswith("_created")
        ),
    ]


async def surface():
    return {*python_names(), *flags(), *await routes_and_metrics()}


def pinned():
    return set(PINNED.read_text().splitlines())


async def test_all_that_was_released_is_still_there():
    assert sorted(pinned() - await surface()) == []


async def test_all_that_is_public_is_pinned():
    assert sorted(await surface() - pinned()) == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | trio.run(surface))))
