"""adapter_config.json: what it asks for, and what it says of each module."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import regex

from creche.engine import checks
from creche.engine.errors import StartupError, first_line
from creche.engine.models.config import Size, convert, read_json

FILE = "adapter_config.json"
MAX_BYTES = 1 << 20
MATCHING_S = 10.0  # for all of an adapter's patterns together
MERGE = "merge the adapter into its base model, and serve that"

# Keys that only training reads, or that do nothing unless another key is set. Any biases show in the tensors.
IDLE = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "bias", "fan_in_fan_out"),
    *("megatron_config", "megatron_core", "runtime_config", "layers_pattern", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    "qalora_group_size",
}
LACKING = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the model's",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "biases",
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "repeated layers",
    "target_parameters": "adapters on parameters, such as experts",
}
# Ways to start training that leave the base model's weights as they are.
PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

Value = TypeVar("Value")


@attrs.frozen
class Settings:
    """The defaults are PEFT's."""

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model
    r: Size = 8
    lora_alpha: float = 8.0
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    init_lora_weights: bool | str = True


def read_settings(folder: Path) -> Settings:
    path = folder / FILE
    if path.stat().st_size > MAX_BYTES:
        raise StartupError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is no adapter's config")
    fields = read_json(path, dict[str, Any])
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"{path} has the peft_type {checks.show(kind)}, and creche runs only LORA: {MERGE}")
    for key in sorted(fields.keys() - attrs.fields_dict(Settings).keys() - IDLE):
        if fields[key]:
            feature = (
                f"creche does not run {LACKING[key]}" if key in LACKING else "creche does not know that key"
            )
            raise StartupError(f"{path} sets {checks.show(key)}, and {feature}: {MERGE}")
    settings = convert(fields, Settings, path)
    if str(settings.init_lora_weights).lower() not in PLAIN_INITS:
        raise StartupError(
            f"{path} has init_lora_weights {checks.show(settings.init_lora_weights)}, so it was trained on "
            f"changed base weights: save it with path_initial_model_for_weight_conversion, or {MERGE}"
        )
    return settings


class Modules:
    """What PEFT would make of each module, by its name in the model that was trained."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._time_left_s = MATCHING_S

    def is_targeted(self, module: str, layer: int) -> bool | None:
        """None if the config leaves that to the model's own defaults."""
        targets, layers = self._settings.target_modules, self._settings.layers_to_transform
        if self._is_among(self._settings.exclude_modules or [], module):
            return False
        if targets is None:
            return None
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or self._is_among(targets, module)
        layers = [layers] if isinstance(layers, int) else layers
        return module in targets or (self._is_among(targets, module) and (not layers or layer in layers))

    def rank(self, module: str) -> int:
        return self._look_up(self._settings.rank_pattern or {}, module, self._settings.r)

    def scale(self, module: str, rank: int) -> float:
        alpha = self._look_up(self._settings.alpha_pattern or {}, module, self._settings.lora_alpha)
        return alpha / (math.sqrt(rank) if self._settings.use_rslora else rank)

    def _is_among(self, names: list[str] | str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list has the ends of names."""
        if isinstance(names, str):
            return self._matches(names, module)
        words = module.split(".")
        return any(".".join(words[first:]) in names for first in range(len(words)))

    def _look_up(self, patterns: Mapping[str, Value], module: str, default: Value) -> Value:
        found = (value for key, value in patterns.items() if self._matches(rf"(.*\.)?({key})", module))
        return next(found, default)

    def _matches(self, pattern: str, module: str) -> bool:
        """`re` would hold the interpreter's lock for as long as a bad pattern took, and stall every stream."""
        began = time.thread_time()
        try:
            compiled = self._compiled.get(pattern) or self._compiled.setdefault(pattern, regex.compile(pattern))
            return bool(compiled.fullmatch(module, concurrent=True, timeout=max(self._time_left_s, 1e-9)))
        except TimeoutError as error:
            raise StartupError(f"{FILE} has patterns that take too long to match: list the modules") from error
        except (regex.error, RecursionError) as error:
            raise StartupError(
                f"{FILE} has a bad pattern {checks.show(pattern)}: {first_line(error)}"
            ) from error
        finally:
            self._time_left_s -= time.thread_time() - began
