"""A family is a description of how its checkpoints differ from the plainest decoder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import ModelConfig, Style

Fields = Mapping[str, Any]  # of config.json


class NotNativeError(StartupError):
    """Our decoder lacks something that transformers may have."""


@attrs.frozen
class ExpertNames:
    """What a checkpoint calls a layer's block of experts, each expert's three matrices, and the router."""

    block: str = "mlp"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router: str = "gate"


@attrs.frozen(kw_only=True)
class Family:
    model_type: str
    # Values for fields that config.json omits, where they differ from Llama's.
    defaults: Fields = attrs.Factory(dict)
    switches: tuple[str, ...] = ()  # the optional fields of config.json that it heeds; it ignores the others
    biases: tuple[str, ...] = ()  # the matrices that always have one, among qkv, output, mlp and router
    qk_norm: bool = False  # whether each query and key head is normalized
    windows: Literal["none", "every layer", "by layer"] = "none"  # where `sliding_window` applies
    experts: ExpertNames | None = None
    fused: bool = False  # whether q, k and v are one tensor, and gate and up another
    ropes: tuple[Literal["partial", "longrope", "proportional", "by layer"], ...] = ()  # beyond the usual
    style: Style = attrs.Factory(Style)
    # Given config.json, the fields that it spells in a way of its own, as recognition.py reads them.
    restate: Callable[[Fields, Path], Fields] = lambda fields, path: {}
    # The last word on the config that recognition.py has made of them.
    refine: Callable[[ModelConfig, Fields, Path], ModelConfig] = lambda config, fields, path: config


@attrs.frozen(kw_only=True)
class Wrapper:
    """A checkpoint that has a vision tower beside a family's model. Only that model is served."""

    model_type: str
    defaults: Fields  # for its `text_config`, where they differ from the family's
    ignored: tuple[str, ...] = ()  # the fields there that have no effect in transformers


@attrs.frozen(kw_only=True)
class EncoderFamily:
    """How an encoder's checkpoints differ from BERT's."""

    classifier: tuple[str, str]  # the two matrices of its head for sequence classification
    counts_from_padding: bool = False  # its first position is the one after the padding token's id
