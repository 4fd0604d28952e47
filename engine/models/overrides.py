"""config.json under `--hf-overrides`.

An override replaces a field. Rope needs more care, since it has two spellings and either may hide the other:
`rope_scaling` beside `rope_theta`, or `rope_parameters`, which holds both.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from creche.engine.errors import StartupError
from creche.engine.models.config import read_json
from creche.engine.models.families.family import Wrapper

Fields = dict[str, Any]

SPELLINGS = ("rope_scaling", "rope_parameters")  # where both are set, transformers takes the first
# What the weights were trained with. These may stand beside the scaling or in it, and outlive a change of it.
TRAINED = ("rope_theta", "partial_rotary_factor")
ORIGINAL = "original_max_position_embeddings"
SHARED = ("tie_word_embeddings", "dtype", "torch_dtype")  # beside `text_config`, these win over those in it


def read_config_fields(folder: Path, overrides: Mapping[str, Any] | None) -> Fields:
    fields = _overridden(read_json(folder / "config.json", Fields), dict(overrides or {}))
    return {name: value for name, value in fields.items() if not _quantizes_only_kv(value)}


def read_text_fields(folder: Path, overrides: Mapping[str, Any] | None, wrapper: Wrapper) -> Fields:
    """Those of the text model beside a vision tower. An override may stand in `text_config` or beside it."""
    outer, overrides = read_json(folder / "config.json", Fields), dict(overrides or {})
    shared = {name: outer[name] for name in SHARED if outer.get(name) is not None}
    own = {**wrapper.defaults, **_object(outer, "text_config", "config.json"), **shared}
    beside = {name: value for name, value in overrides.items() if name != "model_type"}
    fields = _overridden(own, beside | _object(overrides, "text_config", "--hf-overrides"))
    return {name: value for name, value in fields.items() if name not in wrapper.ignored}


def _quantizes_only_kv(field: object) -> bool:
    """Such a checkpoint's weights are plain, and its scales for the KV are found among its tensors."""
    if not (isinstance(field, dict) and field.get("kv_cache_scheme")):
        return False
    groups = field.get("config_groups") or {}
    if not isinstance(groups, dict) or field.get("transform_config") or field.get("sparsity_config"):
        return False
    is_plain = all(isinstance(group, dict) and not group.get("weights") for group in groups.values())
    return field.get("quant_method") == "compressed-tensors" and is_plain


def _overridden(own: Fields, overrides: Fields) -> Fields:
    fields = own | overrides
    if not overrides.keys() & {*SPELLINGS, *TRAINED}:
        return fields

    older, newer = (_object(own, name, "config.json") for name in SPELLINGS)
    current = newer if _by_layer(newer) else _trained(newer) | (older or newer)
    asked = None
    if overrides.keys() & SPELLINGS:
        older_asked, newer_asked = (_object(overrides, name, "--hf-overrides") for name in SPELLINGS)
        asked = _trained(newer_asked) | (older_asked or newer_asked)
    if _by_layer(current) or _by_layer(asked or {}):
        rope = _replaced_by_layer(current, asked, _trained(overrides))
    else:
        rope = _replaced(current, asked, _trained(overrides))
        fields |= _trained(rope)
        if asked and ORIGINAL in asked and ORIGINAL in own and ORIGINAL not in overrides:
            fields[ORIGINAL] = asked[ORIGINAL]  # or the one beside the scaling would hide it

    # Keep the checkpoint's spelling, which is the one that its own code, if any, knows how to read.
    fields = {name: value for name, value in fields.items() if name not in SPELLINGS}
    if newer or _by_layer(rope):
        return fields | {"rope_parameters": rope}
    return fields | {"rope_scaling": rope if asked or older else None}


def _replaced(current: Fields, asked: Fields | None, beside: Fields) -> Fields:
    if asked is None:
        return current | beside
    if asked.keys() - TRAINED and not asked.keys() & {"rope_type", "type"}:
        raise StartupError(
            "--hf-overrides replaces the rope scaling as a whole, but names no rope_type, "
            'so it would switch scaling off: add one, such as "yarn"'
        )
    return _trained(current) | beside | {name: value for name, value in asked.items() if value is not None}


def _replaced_by_layer(current: Fields, asked: Fields | None, beside: Fields) -> Fields:
    """For a model such as Gemma 3, which has a rope for each type of layer."""
    if not _by_layer(current):  # the older spelling describes the layers of full attention only
        current = {"full_attention": current}
    if not (asked and _by_layer(asked)):
        if "full_attention" not in current:
            raise StartupError(f"--hf-overrides must give rope_parameters for each of {', '.join(current)}")
        return current | {"full_attention": _replaced(current["full_attention"] or {}, asked, beside)}
    return current | {
        kind: _replaced(current.get(kind) or {}, _object(asked, kind, "--hf-overrides"), beside)
        for kind in asked
    }


def _by_layer(rope: Fields) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _trained(fields: Fields) -> Fields:
    return {name: fields[name] for name in TRAINED if fields.get(name) is not None}


def _object(fields: Fields, name: str, source: str) -> Fields:
    value = fields.get(name) or {}
    if not isinstance(value, dict):
        raise StartupError(f"{name} in {source} must be an object or null, not {value!r}")
    return value
