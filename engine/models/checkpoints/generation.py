"""A model's sampling defaults: those of its checkpoint, under `--override-generation-config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import msgspec

from creche.engine.errors import StartupError, first_line
from creche.engine.models.config import GenerationConfig, Size, convert, read_json
from creche.engine.models.overrides import read_config_fields
from creche.engine.options import Options

FILE = "generation_config.json"
# Keys of transformers' generation config that change no answer, whatever their values.
IDLE = ("bos_token_id", "pad_token_id", "use_cache", "transformers_version", "_from_model_config")
# Keys that we have no default for, each with the one value that asks for what we do anyway.
NEUTRAL = {
    "do_sample": True,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "skip_special_tokens": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}


def read_generation_config(
    folder: Path, options: Options, adapter_folder: Path | None = None
) -> GenerationConfig:
    """Sampling defaults from the model, from nowhere (`vllm`) or from another folder; and every EOS id.

    An adapter that is served as the model may have its own.
    """
    model = _parse(read_config_fields(folder, options.hf_overrides), folder / "config.json")
    paths = [place / FILE for place in (adapter_folder, folder) if place and (place / FILE).exists()]
    own = _read(paths[0]) if paths else model
    source = options.generation_config
    chosen = own if source == "auto" else GenerationConfig()
    if source not in ("auto", "vllm"):
        chosen = _read(Path(source).expanduser() / FILE)
    chosen = _overridden(chosen, options.override_generation_config or {})
    return attrs.evolve(chosen, eos_token_id=[*chosen.eos_token_ids, *own.eos_token_ids, *model.eos_token_ids])


def _read(path: Path) -> GenerationConfig:
    return _parse(read_json(path, dict[str, Any]), path)


def _parse(fields: Mapping[str, Any], path: Path) -> GenerationConfig:
    try:
        limit = msgspec.convert(fields.get("max_new_tokens"), Size, strict=False)
    except msgspec.ValidationError:  # checkpoints say "no limit" with null, 0 or -1
        limit = None
    return convert({**fields, "max_new_tokens": limit}, GenerationConfig, path)


def _overridden(defaults: GenerationConfig, overrides: Mapping[str, Any]) -> GenerationConfig:
    """As in vLLM, a null removes a default. Unlike there, a key that would be ignored is refused."""
    honoured = attrs.fields_dict(GenerationConfig)
    refused = [
        key
        for key, value in overrides.items()
        if not (key in honoured or key in IDLE or value in (None, NEUTRAL.get(key)))
    ]
    if refused:
        raise StartupError(
            f"--override-generation-config cannot set {', '.join(refused)}: it takes {', '.join(honoured)}"
        )
    try:
        return msgspec.convert(attrs.asdict(defaults) | dict(overrides), GenerationConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"--override-generation-config is not valid: {first_line(error)}") from error
