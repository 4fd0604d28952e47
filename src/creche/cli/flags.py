"""Flags made from a class of options, in the spellings that vLLM accepts."""

from collections.abc import Callable, Mapping
from functools import wraps
from itertools import groupby
from types import UnionType
from typing import Any, get_args, get_origin

import attrs
import click

from creche.cli import vllm_flags
from creche.cli.arguments import Reader
from creche.cli.findings import CommandLineError, Findings, MisspeltError, current_findings
from creche.cli.spelling import Names
from creche.cli.values import (
    BOOLEANS,
    NO_VALUE,
    Given,
    boolean,
    integer,
    json_object,
    json_strings,
    number,
    only,
)
from creche.cli.vllm_flags import idle, lacking
from creche.engine.errors import CrecheError
from creche.engine.options import Options, flag
from creche.http.options import ServerOptions

GROUPS = (ServerOptions, Options)
PARSERS: dict[type, Callable[[str], Any]] = {int: integer, float: number, dict: json_object}
SECRETS = {flag(field.name) for group in GROUPS for field in attrs.fields(group) if not field.repr}


@attrs.frozen
class Dialect:
    """How a command's flags differ from those of `creche serve`."""

    groups: tuple[type[Any], ...] = GROUPS
    aliases: Mapping[str, str] = attrs.Factory(dict)
    idle: Mapping[str, str] = attrs.Factory(dict)  # flags that only get a notice, each with the reason
    lacking: Mapping[str, str] = attrs.Factory(dict)  # switches that must be off, each with what it asks for
    defaults: Mapping[str, Any] = attrs.Factory(dict)  # by field

    def settle(self, given: Given, findings: Findings) -> Given:
        """The flags that are left, once the idle and the lacking ones are reported."""
        for name, values in given.items():
            if name in self.idle:
                findings.no_effect(name, self.idle[name])
            elif name in self.lacking and BOOLEANS.get("".join(values).lower(), True):
                findings.lack(name, self.lacking[name])
        return {name: values for name, values in given.items() if name not in {*self.idle, *self.lacking}}


SERVE = Dialect()


class Flag(click.Option):
    section = "Options"

    def value_from_envvar(self, ctx: click.Context) -> Any:
        """Take the variable as one value, not split at spaces. Strip it, as a secret may end in a newline."""
        if (value := self.resolve_envvar_value(ctx)) is None:
            return None
        return [value.strip()] if self.multiple else value.strip()


class Command(click.Command):
    """Checks the whole command line, and only then hands it to click, in click's spelling."""

    def __init__(self, *args: Any, dialect: Dialect, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._dialect = dialect

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(arg.partition("=")[0] in ("-h", "--help") for arg in args):
            click.echo(ctx.get_help())
            ctx.exit()
        findings = current_findings()
        positionals, given = self._reader(findings).read(args)
        models = [model for model in given.pop("--model", []) if model]
        # An unknown flag or an unreadable file may have hidden the model, or made a value look like one.
        if not findings.is_misspelt and (len(positionals) > 1 or len({*positionals, *models}) != 1):
            findings.mistake("name one model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
        ours = vllm_flags.settle(self._dialect.settle(given, findings), findings)
        words = _checked(self._dialect.groups, ours, findings)
        if findings.problems:
            kind = MisspeltError if findings.is_misspelt else CommandLineError
            raise kind(findings, in_json=given.get("--log-format") == ["json"])
        return super().parse_args(ctx, [*words, *(f"--model={model}" for model in models), "--", *positionals])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, params in groupby(
            self.get_params(ctx), lambda param: getattr(param, "section", "Options")
        ):
            if records := [record for param in params if (record := param.get_help_record(ctx))]:
                with formatter.section(section):
                    formatter.write_dl(records)

    def _reader(self, findings: Findings) -> Reader:
        own = {param.opts[0]: param for param in self.params if isinstance(param, click.Option)}
        dialect = self._dialect
        switches = {name for name, param in own.items() if param.is_flag} | vllm_flags.SWITCHES
        names = Names(
            [*own, *dialect.idle, *dialect.lacking, *vllm_flags.NAMES],
            {*switches, *dialect.lacking},
            refused={*lacking.FLAGS, *dialect.lacking},
            idle={*idle.REASONS, *dialect.idle},
            aliases=dialect.aliases,
        )
        single = {name for name, param in own.items() if not param.multiple}
        return Reader(names, single, SECRETS, findings)


def _checked(groups: tuple[type[Any], ...], given: Given, findings: Findings) -> list[str]:
    """The flags of our own options as click's arguments, without those whose problems go to `findings`."""
    words: list[str] = []
    good: dict[str, Any] = {}
    for group in groups:
        for field in attrs.fields(group):
            if (name := flag(field.name)) not in given or _is_unset(field, given[name]):
                continue
            try:
                value = _parse(field, given[name])
                field.validator(group, field, field.converter(value) if field.converter else value)
            except CrecheError as error:
                findings.problems.append(str(error))
            except ValueError as error:
                findings.mistake(f"{name} {error}")
            else:
                good[field.name] = value
                words += _spell(name, value, given[name])
        try:  # for the rules between options
            group(**{name: good[name] for name in attrs.fields_dict(group) if name in good})
        except CrecheError as error:
            findings.problems.append(str(error))
    return words


def _is_unset(field: "attrs.Attribute[Any]", values: list[str]) -> bool:
    """Free text never is: an empty --admin-key or --ssl-certfile must not turn a protection off."""
    is_text = _kind(field) is str and not _choices(field)
    return field.default is None and not is_text and values in NO_VALUE


def _parse(field: "attrs.Attribute[Any]", values: list[str]) -> Any:
    kind = _kind(field)
    if kind is bool:
        return boolean(values)
    if kind is not tuple:
        return PARSERS.get(kind, str)(only(values))
    if not values:
        raise ValueError("takes a value")
    is_json = values[0].startswith("[") and flag(field.name) not in SECRETS
    return tuple(json_strings(values[0]) if is_json else values)


def _spell(name: str, value: object, typed: list[str]) -> list[str]:
    if isinstance(value, bool):
        return [name if value else f"--no-{name[2:]}"]
    return [f"{name}={item}" for item in (value if isinstance(value, tuple) else typed)]


def model_command(function: Callable[..., None], dialect: Dialect = SERVE) -> click.Command:
    """A command that takes a model and every flag of the server."""
    params = [param for group in dialect.groups for param in flags_for(group, dialect)]

    @click.command(cls=Command, params=params, dialect=dialect)
    @click.argument("model_argument", metavar="MODEL", required=False)
    @click.option("--config", metavar="FILE", expose_value=False, help="A YAML file of flags.")
    @click.option("--model", help="Another way to give MODEL.")
    @wraps(function)
    def command(model_argument: str | None, model: str | None, **values: Any) -> None:
        function(model or model_argument, **values)

    return command


def flags_for(group: type[Any], dialect: Dialect = SERVE) -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    section = ""
    for field in attrs.fields(group):
        kind, name = _kind(field), flag(field.name)
        section = group.SECTIONS.get(field.name, section)
        if name in dialect.idle:
            continue
        aliases = [alias for alias, usual in dialect.aliases.items() if usual == name]
        param = Flag(
            [f"{name}/--no-{name[2:]}" if kind is bool else name, *aliases],
            type=bool if kind is bool else PARSERS.get(kind, str),
            multiple=kind is tuple,
            default=dialect.defaults.get(field.name, field.default),
            show_default=field.default != (),
            envvar=field.metadata["env"],
            show_envvar=True,
            help=describe(field),
        )
        param.section = section
        flags.append(param)
    return flags


def describe(field: "attrs.Attribute[Any]") -> str:
    choices = f" One of {_choices(field)}." if _choices(field) else ""
    synonyms = "".join(f" `{other}` means {usual}." for other, usual in field.metadata["synonyms"].items())
    return f"{field.metadata['help']}{choices}{synonyms}"


def values_for(group: type[Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in attrs.fields_dict(group) if name in values}


def _kind(field: "attrs.Attribute[Any]") -> Any:
    """A field of type `X | None` is parsed as an X."""
    hint = get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type
    return get_origin(hint) or hint


def _choices(field: "attrs.Attribute[Any]") -> str:
    allowed: str = getattr(field.validator, "allowed", "")
    return allowed.removeprefix("one of ") if allowed.startswith("one of ") else ""
