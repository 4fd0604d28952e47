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
from creche.engine.models.layout import EMBEDDING, HEAD

MISMATCH = "the weights do not match config.json, so check --hf-overrides or download them again"

# A tower with what joins it to the text model, and the ways in which that model's own names then start.
TOWER = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector"
    r"|audio_tower|embed_vision|embed_audio)\..*"
)
WRAPPED = re.compile(r"^(model\.)?(language|text)_model\.")
# Tensors that may go unread: rope tables, which we compute; scales for a quantized KV cache, which we lack;
# heads that only training or speculation uses; and a tower.
NEEDLESS = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|self_attn\.[qkv]_(scale|zero_point))"
    r"|(model\.)?(v_head|value_head|mtp)\..*"
    rf"|{TOWER.pattern}"
)
FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")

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
class Entry:
    path: str
    name: str  # in the file
    dtype: str
    shape: tuple[int, ...]
    # For one matrix of fused experts: which expert it is, and which of that expert's rows.
    part: tuple[int, range] | None = None

    @property
    def label(self) -> str:
        if self.part is None:
            return self.name
        expert, rows = self.part
        return f"{self.name}[{expert}, {rows.start}:{rows.stop}]"


def list_tensors(files: Sequence[str]) -> dict[str, Entry]:
    """Keyed by `plain_name`. Fused experts are listed one matrix at a time, as if they had been saved so."""
    entries = {name: part for path in files for entry in _entries(path) for name, part in _unfused(entry)}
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


def _unfused(entry: Entry) -> Iterator[tuple[str, Entry]]:
    """`gate_up_proj` is [experts, 2 * inner, hidden], gate first; `down_proj` is [experts, hidden, inner]."""
    name = plain_name(entry.name)
    if name.startswith("linear."):  # sentence-transformers' dense layers differ only in their folders
        name = f"{PurePath(entry.path).parent.name}.{name}"
    if not ((fused := FUSED.fullmatch(name)) and len(entry.shape) == 3):
        yield name, entry
        return
    num_experts, height, width = entry.shape
    halves = {"gate": range(height // 2), "up": range(height // 2, height)}
    for expert in range(num_experts):
        for matrix, rows in (halves if fused[2] == "gate_up" else {"down": range(height)}).items():
            part = attrs.evolve(entry, shape=(len(rows), width), part=(expert, rows))
            yield f"{fused[1]}.{expert}.{matrix}_proj.weight", part
