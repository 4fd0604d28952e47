"""A family is a description of how its checkpoints differ from the plainest decoder."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs


@attrs.frozen
class ExpertNames:
    """What a checkpoint calls a layer's block of experts, and each expert's three matrices."""

    block: str = "mlp"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@attrs.frozen(kw_only=True)
class Family:
    # Values for fields that config.json omits, where they differ from Llama's.
    defaults: Mapping[str, Any] = attrs.Factory(dict)
    switches: tuple[str, ...] = ()  # the optional fields of config.json that it heeds; it ignores the others
    biases: tuple[str, ...] = ()  # the matrices that always have one, among qkv, output and mlp
    qk_norm: bool = False  # whether each query and key head is normalized
    windows: Literal["none", "every layer", "by layer"] = "none"  # where `sliding_window` applies
    experts: ExpertNames | None = None


@attrs.frozen(kw_only=True)
class EncoderFamily:
    """How an encoder's checkpoints differ from BERT's."""

    classifier: tuple[str, str]  # the two matrices of its head for sequence classification
    counts_from_padding: bool = False  # its first position is the one after the padding token's id
