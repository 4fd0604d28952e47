"""The tensors in a checkpoint's files, from their headers alone.

transformers saves and loads one model under several sets of names. Here they are all brought to one.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import attrs
from safetensors import SafetensorError, safe_open

from creche.engine.errors import StartupError, first_line
from creche.engine.models.families import FAMILIES
from creche.engine.models.families.family import ExpertNames
from creche.engine.models.native.layout import EMBEDDING, HEAD

MISMATCH = "the weights do not match config.json, so check --hf-overrides or download them again"

# A tower with what joins it to the text model, and the ways in which that model's own names then start.
TOWER = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector"
    r"|audio_tower|embed_vision|embed_audio)\..*"
)
WRAPPED = re.compile(r"^(model\.)?(language|text)_model\.")
# Tensors that may go unread: rope tables, which we compute; scales for activations, which we do not round,
# and for KV that is not in 8 bits; heads that only training or speculation uses; and a tower.
NEEDLESS = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|self_attn\.[qkv]_(scale|zero_point))"
    r"|.*[._](input|activation)_scale|.*\.self_attn\.(\w+\.)?([qkv]|kv|prob|output)_scale"
    r"|(model\.)?(v_head|value_head|mtp)\..*"
    rf"|{TOWER.pattern}"
)
FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales|_scale_inv)")
# By the end of a fused tensor's name: what each expert's part of it is called, and how many axes it has.
FUSED_KINDS = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("blocks", 4),
    "_scales": ("scales", 3),
    "_scale_inv": ("weight_scale_inv", 3),
}

# An encoder's names: saved with a head or without, and as TensorFlow had them.
RENAMINGS = (
    (re.compile(r"^(bert|roberta)\."), ""),
    (re.compile(r"^embeddings\.word_embeddings"), EMBEDDING),
    (re.compile(r"LayerNorm\.gamma$"), "LayerNorm.weight"),
    (re.compile(r"LayerNorm\.beta$"), "LayerNorm.bias"),
)

_PLAIN = ExpertNames()
# Each family's own words for its experts, with the plain ones that transformers also takes.
_SYNONYMS = {
    own: plain
    for names in (family.experts for family in FAMILIES.values() if family.experts)
    for own, plain in zip((names.block, *names.gate_up_down), (_PLAIN.block, *_PLAIN.gate_up_down), strict=True)
}


@attrs.frozen
class Part:
    """One matrix's share of a tensor that holds all of a layer's experts."""

    expert: int
    rows: range
    is_transposed: bool  # the expert's rows run along the tensor's last axis


@attrs.frozen
class Entry:
    path: str
    name: str  # in the file
    dtype: str
    shape: tuple[int, ...]
    part: Part | None = None

    @property
    def label(self) -> str:
        if self.part is None:
            return self.name
        rows = self.part.rows
        step = f":{rows.step}" * (rows.step > 1)
        return (
            f"{self.name}[{self.part.expert}, {':, ' * self.part.is_transposed}{rows.start}:{rows.stop}{step}]"
        )


def list_tensors(files: Sequence[str]) -> dict[str, Entry]:
    """Keyed by `plain_name`. Fused experts are listed one matrix at a time, as if they had been saved so."""
    saved = [entry for path in files for entry in _entries(path)]
    # Only gpt-oss's fused experts have biases, and it lays them out in its own way.
    interleaved = any(entry.name.endswith(".experts.gate_up_proj_bias") for entry in saved)
    entries = {name: part for entry in saved for name, part in _unfused(entry, interleaved)}
    if head := entries.get(f"{HEAD}.weight"):  # a tied pair may be saved under either name; see tying.py
        entries.setdefault(f"{EMBEDDING}.weight", head)
    return entries


def plain_name(name: str) -> str:
    name = WRAPPED.sub("", name)
    if name.startswith(("embed_tokens", "layers.", "norm.", "per_layer_")):  # saved without its head
        name = f"model.{name}"
    for pattern, plain in RENAMINGS:
        name = pattern.sub(plain, name)
    return ".".join(_SYNONYMS.get(word, word) for word in name.split("."))


def missing(name: str) -> StartupError:
    if name == f"{HEAD}.weight":
        return StartupError(
            f"the checkpoint has no tensor {name}, and does not tie it to the embedding, "
            "so it cannot generate text: use one that was saved as a causal language model, "
            "or give --runner pooling for its embeddings"
        )
    if name.startswith(("score.", "classifier.", "pooler.")):
        return StartupError(
            f"the checkpoint has no tensor {name}, so it cannot classify or score text: "
            "use one that was saved for sequence classification"
        )
    return StartupError(f"the checkpoint has no tensor {name}: {MISMATCH}")


def check_needless(unread: Sequence[str], cut_from: int | None) -> None:
    """A tensor that was not read is a part of the model that would silently be missing.

    `cut_from` is the first layer that `--hf-overrides` cut off, if it sets their number.
    """
    for name in sorted(unread):
        layer = re.match(r"(\w+\.)?(layers|h|encoder\.layer)\.(\d+)\.", WRAPPED.sub("", name))
        if NEEDLESS.fullmatch(name) or (layer and cut_from is not None and int(layer[3]) >= cut_from):
            continue
        if name.startswith(("score.", "classifier.", "qa_outputs.")):
            raise StartupError(
                f"the checkpoint has an extra tensor {name}, so it scores text and does not generate it: "
                "use a causal language model, or give --convert classify"
            )
        raise StartupError(f"the checkpoint has an extra tensor {name}: {MISMATCH}")


def check_is_no_pointer(path: str) -> None:
    with open(path, "rb") as raw:
        if raw.read(64).startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is only a Git LFS pointer: run `git lfs pull` there")


def _entries(path: str) -> Iterator[Entry]:
    try:
        with safe_open(path, framework="numpy") as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                yield Entry(path, name, header.get_dtype(), tuple(header.get_shape()))
    except (SafetensorError, OSError) as error:
        if not os.access(path, os.R_OK):
            raise StartupError(f"cannot read {path}: check that it is there, and its permissions") from error
        check_is_no_pointer(path)
        raise StartupError(f"{path} is damaged; download it again ({first_line(error)})") from error


def _unfused(entry: Entry, interleaved: bool) -> Iterator[tuple[str, Entry]]:
    """`gate_up_proj` is [experts, 2 * inner, hidden], gate first; `down_proj` is [experts, hidden, inner].

    If `interleaved`, gate's and up's rows alternate, and unquantized weights have their inputs first.
    """
    name = plain_name(entry.name)
    if name.startswith("linear."):  # sentence-transformers' dense layers differ only in their folders
        name = f"{PurePath(entry.path).parent.name}.{name}"
    if not ((fused := FUSED.fullmatch(name)) and len(entry.shape) == FUSED_KINDS[fused[3]][1]):
        yield name, entry
        return
    kind, _ = FUSED_KINDS[fused[3]]
    if interleaved and kind == "weight_scale_inv":  # its blocks would mix gate's rows with up's
        raise StartupError("gpt-oss's experts are not supported in FP8: use its MXFP4 or 16-bit release")
    is_transposed = interleaved and kind == "weight"
    height, *rest = entry.shape[:0:-1] if is_transposed else entry.shape[1:]
    matrices = _gate_and_up(range(height), interleaved) if fused[2] == "gate_up" else {"down": range(height)}
    for expert in range(entry.shape[0]):
        for matrix, rows in matrices.items():
            part = attrs.evolve(entry, shape=(len(rows), *rest), part=Part(expert, rows, is_transposed))
            yield f"{fused[1]}.{expert}.{matrix}_proj.{kind}", part


def _gate_and_up(rows: range, interleaved: bool) -> dict[str, range]:
    if len(rows) == 1:  # one scale for both
        return {"gate": rows, "up": rows}
    half = len(rows) // 2
    return {"gate": rows[::2], "up": rows[1::2]} if interleaved else {"gate": rows[:half], "up": rows[half:]}
