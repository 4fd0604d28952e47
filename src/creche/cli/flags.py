"""Flags made from a class of options, in the spellings that vLLM accepts."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

import attrs
import click

from creche.engine.options import flag

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Command(click.Command):
    """Takes `--a_b` for `--a-b`, and `--x False` or `--x=False` for `--no-x`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(self._respell(args)))

    def _respell(self, args: list[str]) -> Iterator[str]:
        switches = {param.opts[0]: param.secondary_opts[0] for param in self.params if param.secondary_opts}
        remaining = args[::-1]
        while remaining:
            arg = remaining.pop()
            if not arg.startswith("--"):
                yield arg
                continue
            name, equals, value = arg.partition("=")
            name = name.replace("_", "-")
            if name in switches and not equals and remaining and remaining[-1].lower() in BOOLEANS:
                value = remaining.pop()
            if name in switches and value.lower() in BOOLEANS:
                yield name if BOOLEANS[value.lower()] else switches[name]
            else:
                yield name + equals + value


def flags_for(group: type[Any]) -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    for field in attrs.fields(group):
        kind = next(iter(get_args(field.type)), field.type)  # the X of `X | None`
        name = flag(field.name)
        spelling = f"{name}/--no-{name[2:]}" if kind is bool else name
        flags.append(
            click.Option(
                [spelling],
                type=kind,
                default=field.default,
                show_default=True,
                envvar=field.metadata["env"],
                show_envvar=True,
                help=describe(field),
            )
        )
    return flags


def describe(field: "attrs.Attribute[Any]") -> str:
    allowed: str = getattr(field.validator, "allowed", "")
    choices = f" {allowed.capitalize()}." if allowed.startswith("one of") else ""
    return f"{field.metadata['help']}{choices}"


def values_for(group: type[Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in attrs.fields_dict(group)}
