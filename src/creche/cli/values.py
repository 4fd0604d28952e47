"""From a flag's text to its value. A ValueError's message reads on from the flag's name."""

import json
import re
from contextlib import suppress
from typing import Any

Given = dict[str, list[str]]
"""A command line: the words after each flag, by the flag's full name."""

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
NO_VALUE = ([""], ["None"])  # vLLM reads these as if the flag were left out, and Helm charts rely on that
MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def only(values: list[str]) -> str:
    if len(values) != 1:
        raise ValueError("takes one value")
    return values[0]


def boolean(values: list[str]) -> bool:
    """A switch with no value is on."""
    if (on := BOOLEANS.get(" ".join(values).lower() or "true")) is None:
        raise ValueError("takes true or false")
    return on


def integer(text: str | int) -> int:
    """1k is 1,000 and 1K is 1,024. Underscores may group the digits."""
    with suppress(ValueError, OverflowError):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", str(text)):
            return round(float(match[1]) * MULTIPLES[match[2]])
        return int(text)
    raise ValueError(f"must be an integer such as 4096, 4k or 4K, not {text!r}")


def number(text: str | float) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"must be a number, not {text!r}") from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _json(text), dict):
        raise ValueError("""must be a JSON object, quoted for the shell as in '{"key": 1}'""")
    return value


def json_strings(text: str) -> list[str]:
    if not isinstance(value := _json(text), list):
        raise ValueError("""must be a JSON list, quoted for the shell as in '["a", "b"]'""")
    return [json.dumps(item) if isinstance(item, dict) else str(item) for item in value]


def set_dotted(fields: dict[str, Any], path: str, text: str) -> None:
    """Apply `--flag.a.b TEXT`, whose `path` is `a.b`. With `a.b+`, the items between commas join a list."""
    *parents, key = path.removesuffix("+").split(".")
    if not all([*parents, key]):
        raise ValueError("needs a key after each dot")
    for parent in parents:
        if not isinstance(fields.get(parent), dict):
            fields[parent] = {}
        fields = fields[parent]
    if path.endswith("+"):
        fields[key] = (fields[key] if isinstance(fields.get(key), list) else []) + text.split(",")
    else:
        fields[key] = _merged(fields.get(key), _guess(text))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _guess(text: str) -> Any:
    """A key has no declared type, so its value is JSON if it can be, else an integer such as 4k, else text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    with suppress(ValueError):
        return integer(text)
    return text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
