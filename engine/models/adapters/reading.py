"""From an adapter's files to an `Adapter`. Each function here blocks, and is meant for a thread."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

import attrs

from creche.engine import checks
from creche.engine.errors import InvalidRequestError, StartupError
from creche.engine.models.adapters import pieces
from creche.engine.models.adapters.settings import FILE, MERGE, Modules, read_settings
from creche.engine.models.adapters.targets import adaptable
from creche.engine.models.adapters.tensor_file import LARGEST, TensorFile, open_tensor_file
from creche.engine.models.checkpoints.hub import Repository, fetch, not_cached, open_repository
from creche.engine.models.checkpoints.tensors import TOWER, plain_name
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layout import Projection
from creche.engine.models.native.sharding import whole
from creche.engine.options import Options
from creche.engine.tuning import Adapter

WEIGHTS, PICKLE = "adapter_model.safetensors", "adapter_model.bin"
WRAPPER = "base_model.model."  # PEFT puts it before the model's own names
OTHER_BASE = "check that it was trained on this model"
# Patterns in the names of tensors that are not plain LoRA on a layer's projections.
OTHER_TENSORS = (
    (r"lora_magnitude_vector", "DoRA"),
    (r"embed_tokens|lm_head|lora_embedding", "adapters that change the embedding or the head"),
    (r"\bexperts\b|\.(gate|router)\.", "adapters on experts or their router"),
    (r"shared_expert_gate", "adapters on the shared expert's gate"),
    (r"\.conv1d\.", "adapters on a DeltaNet's convolution"),
    (r"per_layer_", "adapters on a layer's own embedding"),
    (r"\.bias$", "adapters with biases"),
)


@attrs.frozen
class _Change:
    """To one projection."""

    projection: Projection
    a: str  # the names of its two tensors
    b: str
    rank: int
    scale: float


def read_adapter(source: str, config: ModelConfig, options: Options, max_bytes: int | None = None) -> Adapter:
    """Raises `InvalidRequestError` if the folder or hub name will not do for this model."""
    options = attrs.evolve(options, revision=None, trust_remote_code=False)  # those are about the model
    try:
        repository = open_repository(source, options, what="LoRA adapter", marker=FILE)
        return read_from(repository, config, options, max_rank=options.max_lora_rank, max_bytes=max_bytes)
    except (StartupError, OSError, ValueError) as error:  # the last two are for paths that cannot be opened
        raise InvalidRequestError(str(error), "path") from error


def read_listed(config: ModelConfig, options: Options) -> Iterator[tuple[str, Adapter]]:
    """Those of --lora-modules with their names, for a command that looks at them before any engine starts."""
    for name, source in options.adapter_sources.items():
        try:
            yield name, read_adapter(source, config, options)
        except InvalidRequestError as error:
            raise StartupError(f"--lora-modules {name}: {error}") from error


def read_from(
    repository: Repository,
    config: ModelConfig,
    options: Options,
    *,
    max_rank: int,
    max_bytes: int | None = None,
) -> Adapter:
    """Raises `StartupError`."""
    _check_has(repository, FILE)
    modules = Modules(read_settings(repository.folder))
    _check_has(repository, WEIGHTS)
    (path,) = fetch(repository, [WEIGHTS], attrs.evolve(options, use_tqdm_on_load=False))
    try:
        with open_tensor_file(path) as file:
            changes = _changes(file, modules, config)
            if (rank := max(change.rank for change in changes)) > max_rank:
                raise StartupError(f"{repository.name} has rank {rank}, and --max-lora-rank is {max_rank}")
            if max_bytes is not None and file.num_bytes > max_bytes:
                sizes = f"{file.num_bytes >> 20:,} MiB, and there is room for {max_bytes >> 20:,}"
                raise StartupError(f"not enough memory: {repository.name} has {sizes}; unload another adapter")
            encoded = tuple(pieces.encode(band for change in changes for band in _bands(file, change)))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    return Adapter(source=repository.name, digest=_digest(encoded), rank=rank, pieces=encoded)


def _check_has(repository: Repository, name: str) -> None:
    if name in repository.files:
        return
    if name == WEIGHTS and PICKLE in repository.files:
        raise StartupError(
            f"{repository.name} has only {PICKLE}, and a pickle can run code: save it again as safetensors"
        )
    if repository.outage:
        raise not_cached(repository, name)
    raise StartupError(f"{repository.name} has no {name}: give the folder that PEFT's save_pretrained wrote")


def _changes(file: TensorFile, modules: Modules, config: ModelConfig) -> list[_Change]:
    """In the model's order. The config, the tensors and the model must all agree."""
    names = {name.removeprefix(WRAPPER): name for name in file.headers}
    if not names:
        raise StartupError(f"{WEIGHTS} has no tensors: save the adapter again")
    prefix, shard = _layers_prefix(names), whole(config)
    targets = {
        prefix + part.name.removeprefix("model."): (layer, part)
        for layer in range(config.num_layers)
        for parts in adaptable(config, layer, shard)
        for part in parts
    }
    known = {name for module in targets for name in _pair(module)}
    if config.wrapper:  # no text passes through its tower
        known |= {name for name in names if TOWER.fullmatch(name)}
    if strays := sorted(names.keys() - known) + sorted(file.headers.keys() - set(names.values())):
        raise _stray(strays[0])
    changes = []
    for module, (layer, projection) in targets.items():
        is_targeted, pair = modules.is_targeted(module, layer), _pair(module)
        if not (is_targeted or names.keys() & pair):
            continue
        if is_targeted is False:
            raise StartupError(f"{WEIGHTS} has tensors for {module}, which {FILE} does not target")
        if missing := [name for name in pair if name not in names]:
            raise StartupError(f"the adapter targets {module}, but has no tensor {missing[0]}: {OTHER_BASE}")
        changes.append(_change(file, modules, module, projection, [names[name] for name in pair]))
    if not changes:
        raise StartupError("the adapter changes only the vision tower, which creche does not run")
    return changes


def _layers_prefix(names: Iterable[str]) -> str:
    """What comes before `layers.`, which depends on the class of the model that it was trained on."""
    prefixes = (name.partition("layers.")[0] for name in names if plain_name(name).startswith("model.layers."))
    return next(prefixes, "model.")


def _pair(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _stray(name: str) -> StartupError:
    shown = f"the adapter has a tensor {name[:200]!r}"
    for pattern, feature in OTHER_TENSORS:
        if re.search(pattern, name[:200]):
            return StartupError(f"{shown}, and creche does not run {feature}: {MERGE}")
    return StartupError(f"{shown}, which is not LoRA on one of this model's projections: {OTHER_BASE}")


def _change(
    file: TensorFile, modules: Modules, module: str, projection: Projection, names: Sequence[str]
) -> _Change:
    (a, b), rank = names, modules.rank(module)
    if rank < 1:
        raise StartupError(f"{FILE} gives {module} the rank {rank}, which must be at least 1")
    for name, shape in (a, (rank, projection.num_inputs)), (b, (projection.num_outputs, rank)):
        if (found := file.headers[name].shape) != shape:
            shapes = f"{checks.show(found)}, not {checks.show(shape)}"
            raise StartupError(f"tensor {name} has shape {shapes}: {OTHER_BASE}, at the rank in {FILE}")
    if not abs(scale := modules.scale(module, rank)) <= LARGEST:
        raise StartupError(f"{FILE} scales {module} by {scale:g}, which is over {LARGEST}: check lora_alpha")
    return _Change(projection, a, b, rank, scale)


def _bands(file: TensorFile, change: _Change) -> Iterator[pieces.Band]:
    (a_dtype, a), (b_dtype, b) = file.read(change.a), file.read(change.b)
    step = max(pieces.PIECE_BYTES * change.rank // (a.nbytes + b.nbytes), 1)
    for first in range(0, change.rank, step):
        own_a, own_b = a[first : first + step].tobytes(), b.T[first : first + step].copy().tobytes()
        yield pieces.Band(change.projection.name, first, change.scale, a_dtype, own_a, b_dtype, own_b)


def _digest(encoded: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in encoded:
        digest.update(piece)
    return digest.hexdigest()
