"""Which of a repository's files hold the weights; and if none does, what it holds instead."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePath

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.hub import Repository, not_cached
from creche.engine.models.config import Dense, read_json

log = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
INDEX = f"model{INDEX_SUFFIX}"
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.safetensors")
NOT_THE_MODEL = ("adapter_model", "consolidated", "optimizer", "value_head", ".")  # how their names begin

# Patterns of file names, with what a repository that has one of them and no usable weights is.
PICKLES = (
    r"(?!training_args|optimizer|scheduler|rng_state).*\.(bin|pt|pth|ckpt)",
    "has only pickled weights: creche reads weights from safetensors files only, "
    "since a pickle can run code. Use a revision that has them, or convert it",
)
OTHER_FORMATS = (
    (r".*\.gguf", "is in the GGUF format, which creche does not read: use the model's safetensors release"),
    (
        r"params\.json|consolidated.*\.safetensors",
        "is in Mistral's or Meta's own format, which creche does not read: use its release for transformers",
    ),
)


@attrs.frozen
class WeightFiles:
    names: tuple[str, ...]
    entry: str | None  # the file or the index that transformers can be pointed at; None for bare shards


@attrs.frozen
class _Index:
    weight_map: dict[str, str]


def check_has_config(repository: Repository) -> None:
    """Name the format of a model that has no config.json because it is not in transformers' format."""
    if "config.json" not in repository.files and (refusal := _other_format(repository, OTHER_FORMATS)):
        raise refusal


def has_own_weights(repository: Repository) -> bool:
    """Whether it holds a model. Some trainers save a config.json beside an adapter, with no such weights."""
    files = (file for file in repository.files if "/" not in file and not file.startswith(NOT_THE_MODEL))
    return "config.json" in repository.files and any(
        file.endswith((".safetensors", INDEX_SUFFIX)) or file.startswith("pytorch_model") for file in files
    )


def choose_weight_files(repository: Repository, named: object = None) -> WeightFiles:
    """The files that transformers would read, or else the only set that there is.

    `named` is `transformers_weights` in config.json, which may name a file or an index.
    """
    if named is not None:
        return _complete(repository, _named(repository, named))
    if SINGLE in repository.files:
        if INDEX in repository.files and any(map(SHARD.fullmatch, repository.files)):
            log.warning("%s has both %s and shards. Only the former is read", repository.name, SINGLE)
        return WeightFiles((SINGLE,), SINGLE)

    # An index of which no shard is here was left over from an earlier save, or copied from another model.
    indexed = _from_entry(repository, INDEX) if INDEX in repository.files else None
    if indexed and any(_has(repository, name) for name in indexed.names):
        return _complete(repository, indexed)
    found = _other_sets(repository)
    if len(found) > 1:
        listed = ", ".join(files.entry or files.names[0] for files in found)
        raise StartupError(
            f"{repository.name} has several sets of weights ({listed}): "
            """name a file or an index with --hf-overrides '{"transformers_weights": "NAME"}'"""
        )
    if found:
        return _complete(repository, found[0])
    if repository.outage:
        raise not_cached(repository, "its safetensors weights")
    if refusal := _other_format(repository, (*OTHER_FORMATS, PICKLES)):
        raise refusal
    if indexed and indexed.names:
        return _complete(repository, indexed)
    raise StartupError(
        f"{repository.name} has no weights: download its safetensors files, or give --load-format dummy"
    )


def choose_dense_files(repository: Repository, layers: Sequence[Dense]) -> tuple[str, ...]:
    """sentence-transformers saves each dense layer in a folder of its own."""
    names = tuple(layer.file for layer in layers if layer.file)
    for name in names:
        pickled = str(PurePath(name).with_name("pytorch_model.bin"))
        if not _has(repository, name) and _has(repository, pickled):
            raise StartupError(f"{repository.name}/{PurePath(name).parent} {PICKLES[1]}")
    return _complete(repository, WeightFiles(names, None)).names


def _named(repository: Repository, name: object) -> WeightFiles:
    if not (isinstance(name, str) and name.endswith((".safetensors", INDEX_SUFFIX))):
        raise StartupError(f"transformers_weights is {name!r}: name a safetensors file, or an index of them")
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise StartupError(f"transformers_weights is {name!r}: name a file inside the model's folder")
    return _from_entry(repository, name)


def _from_entry(repository: Repository, entry: str) -> WeightFiles:
    if not entry.endswith(INDEX_SUFFIX):
        return WeightFiles((entry,), entry)
    shards = read_json(repository.folder / entry, _Index).weight_map.values()
    return WeightFiles(tuple(sorted(set(shards))), entry)


def _other_sets(repository: Repository) -> list[WeightFiles]:
    """Weights under other names, such as AutoGPTQ gives: an index's shards, numbered shards, or one file."""
    files = sorted(file for file in repository.files if "/" not in file and not file.startswith(NOT_THE_MODEL))
    indexes = [_from_entry(repository, file) for file in files if file.endswith(INDEX_SUFFIX)]
    found = [index for index in indexes if repository.files.intersection(index.names)]
    for file in files:
        if not file.endswith(".safetensors") or any(file in known.names for known in found):
            continue
        if (shard := SHARD.fullmatch(file)) and 0 < int(shard[2]) <= int(shard[3]):
            numbers = range(1, int(shard[3]) + 1)
            found.append(
                WeightFiles(tuple(f"{shard[1]}-{n:05}-of-{shard[3]}.safetensors" for n in numbers), None)
            )
        else:
            found.append(WeightFiles((file,), file))
    return found


def _complete(repository: Repository, chosen: WeightFiles) -> WeightFiles:
    for name in chosen.names:
        if _has(repository, name):
            continue
        if repository.outage:
            raise not_cached(repository, name)
        raise StartupError(
            f"{repository.name} has no {name}, which should hold some of its weights: download or save it again"
        )
    return chosen


def _has(repository: Repository, name: str) -> bool:
    """An index may list shards in a subfolder, and those of a local folder are not among its `files`."""
    return name in repository.files or (repository.folder / name).is_file()


def _other_format(repository: Repository, formats: Sequence[tuple[str, str]]) -> StartupError | None:
    for pattern, verdict in formats:
        if any(re.fullmatch(pattern, file) for file in repository.files):
            return StartupError(f"{repository.name} {verdict}")
    return None
