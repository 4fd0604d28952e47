"""Recognizing quantized checkpoints from their configs. reading.py reads them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.tensors import WRAPPED
from creche.engine.models.config import Method, QuantFormat, Size, convert, read_json

LAYOUTS: dict[tuple[str, str], Method] = {
    ("awq", "gemm"): "awq",
    ("gptq", "gptq"): "gptq",
    ("gptq", "gptq_v2"): "gptq_v2",
}
OLDER_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}
MX_GROUP_SIZE = 32
# By vLLM's names: the outputs and the inputs that share a scale when weights are rounded as they load.
FP8_BLOCKS = {"fp8": (None, None), "fp8_per_channel": (1, None), "fp8_per_block": (128, 128)}


@attrs.frozen
class _Numbers:
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    actorder: str | bool | None = None
    block_structure: tuple[Size, Size] | None = None
    symmetric: bool = True


@attrs.frozen
class _Scheme:
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    targets: tuple[str, ...] = ("Linear",)


@attrs.frozen
class _Fields:
    quant_method: str | None = None
    bits: int | None = None
    w_bit: int = 4
    group_size: int | None = None
    q_group_size: int = 128
    version: str | None = None  # AWQ's layout
    modules_to_not_convert: list[str] | None = None
    checkpoint_format: str | None = None  # GPTQ's layout; it may also be in `format`
    format: str | None = None
    desc_act: bool | None = None
    lm_head: bool = False
    weight_block_size: tuple[Size, Size] | None = None  # these three are FP8's
    ignored_layers: list[str] | None = None
    fmt: str = "e4m3"
    config_groups: dict[str, _Scheme] = attrs.Factory(dict)  # the rest are compressed-tensors'
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None


def read_quant_format(config: Mapping[str, Any], path: Path, asked: str | None) -> QuantFormat | None:
    """`asked` is --quantization, which must agree with a checkpoint that is quantized."""
    fields = config.get("quantization_config") or config.get("compression_config")
    for name, method in OLDER_FILES.items():
        if not fields and path.with_name(name).is_file():
            fields = {"quant_method": method} | read_json(path.with_name(name), dict[str, Any])
    quant_format = _quant_format(convert(fields, _Fields, path)) if fields else None
    if quant_format is None and asked in FP8_BLOCKS:
        height, width = FP8_BLOCKS[asked]
        return QuantFormat("fp8", width, _not_converted(["lm_head"]), block_height=height, at_load=True)

    found = quant_format.method.removesuffix("_v2") if quant_format else None
    if asked not in (None, "none", "None", *_flags_for(found)):
        raise StartupError(
            f"--quantization is {asked}, but the checkpoint is {found or 'not quantized'}: leave the flag out"
        )
    return quant_format


def _flags_for(method: str | None) -> tuple[str, ...]:
    if method is None:
        return "int8", "int4"
    if method == "fp8":
        return *FP8_BLOCKS, "compressed-tensors"
    return (
        (method,)
        if method == "mxfp4"
        else (method, f"auto_{method}", f"{method}_marlin", "marlin", "moe_wna16")
    )


def _quant_format(raw: _Fields) -> QuantFormat:
    method = (raw.quant_method or "").lower()
    if method == "compressed-tensors":
        return _compressed(raw)
    if method == "fp8":
        return _fp8(raw)
    if method == "mxfp4":  # of which only experts are made
        ignored = _not_converted(raw.modules_to_not_convert or ())
        return QuantFormat("mxfp4", MX_GROUP_SIZE, (*ignored, r"^(?!.*\.experts\.)"))
    if method not in ("awq", "gptq"):
        _refuse(f"quantization {raw.quant_method!r}")
    if (raw.bits or raw.w_bit) != 4:
        _refuse(f"{raw.bits or raw.w_bit}-bit {method}")
    group_size = _group_size(raw.group_size or raw.q_group_size)
    ignored = _not_converted([*(raw.modules_to_not_convert or ()), *(() if raw.lm_head else ("lm_head",))])
    layout = (
        (raw.version or "gemm") if method == "awq" else raw.checkpoint_format or raw.format or "gptq"
    ).lower()
    if (known := LAYOUTS.get((method, layout))) is None:
        _refuse(f"{method} in the {layout!r} layout")
    return QuantFormat(known, group_size, ignored, act_order=bool(raw.desc_act and group_size))


def _fp8(raw: _Fields) -> QuantFormat:
    if raw.fmt.lower() not in ("e4m3", "float8_e4m3fn"):
        _refuse(f"FP8 in the {raw.fmt!r} format")
    height, width = raw.weight_block_size or (None, None)
    names = [*(raw.modules_to_not_convert or ()), *(raw.ignored_layers or ()), "lm_head"]
    return QuantFormat("fp8", width, _not_converted(names), block_height=height)


def _compressed(raw: _Fields) -> QuantFormat:
    schemes = list(raw.config_groups.values())
    numbers = [scheme.weights or _Numbers() for scheme in schemes]
    is_fp8 = all((weights.num_bits, weights.type) == (8, "float") for weights in numbers)
    formats = ("float-quantized", "naive-quantized", "mixed-precision") if is_fp8 else ("pack-quantized",)
    if raw.format not in formats or not schemes:
        _refuse(f"compressed-tensors in the {raw.format!r} format")
    if raw.transform_config:
        _refuse("compressed-tensors with transforms")
    for scheme, weights in zip(schemes, numbers, strict=True):
        if is_fp8 and not weights.symmetric:
            _refuse("FP8 with zero points")
        if not is_fp8 and ((weights.num_bits, weights.type) != (4, "int") or scheme.input_activations):
            _refuse("compressed-tensors other than W4A16 and FP8")
        if weights.strategy not in (None, "group", "channel", *("tensor", "block") * is_fp8):
            _refuse(f"compressed-tensors with the {weights.strategy!r} strategy")
    ignored = _left_out(raw.ignore or (), [target for scheme in schemes for target in scheme.targets])
    size = _group_size(weights.group_size or -1)
    if is_fp8:
        height, size = weights.block_structure or (None if weights.strategy == "tensor" else 1, size)
        return QuantFormat("fp8", size, ignored, block_height=height)
    return QuantFormat("compressed-tensors", size, ignored, weights.actorder in (True, "group", "dynamic"))


def _not_converted(names: Sequence[str]) -> tuple[str, ...]:
    """A name may be of a module or of what holds it, and may have stars for layers' numbers."""
    literals = (re.escape(WRAPPED.sub("", name.strip("."))).replace(r"\*", ".*") for name in names)
    return tuple(rf"(^|\.){literal}($|\.)" for literal in literals)


def _left_out(ignore: Sequence[str], targets: Sequence[str]) -> tuple[str, ...]:
    """compressed-tensors' lists, which hold modules' names, patterns after `re:`, and classes' names."""

    def pattern(name: str) -> str:
        if name.startswith("re:"):
            return f"^(?:{name[3:]})"
        return rf"^(model\.)?{re.escape(WRAPPED.sub('', name))}$"

    patterns = [pattern(name) for name in ignore]
    if targets and "Linear" not in targets:
        patterns.append(f"^(?!{'|'.join(map(pattern, targets))})")
    try:
        re.compile("|".join(patterns))
    except re.error as error:
        raise StartupError(
            f"the quantization config's `ignore` or `targets` has a pattern that is not valid: {error}"
        ) from error
    return tuple(patterns)


def _group_size(size: int) -> int | None:
    if size != -1 and (size <= 0 or size % 8):
        _refuse(f"a group size of {size}")
    return None if size == -1 else size


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"{what} is not supported: use a 4-bit AWQ (GEMM), GPTQ or compressed-tensors W4A16 checkpoint, "
        "one in FP8, or the 16-bit one with --quantization fp8 or int8"
    )
