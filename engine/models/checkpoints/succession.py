"""Whether a checkpoint may take the place of the one that is served, as far as that shows without torch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.checkpoint import Checkpoint, find_checkpoint
from creche.engine.models.checkpoints.identity import Stamp, stamps_of
from creche.engine.models.checkpoints.tensors import list_tensors
from creche.engine.models.checkpoints.zeros import check_written_to_the_end, count_last_zeros
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layout import EMBEDDING
from creche.engine.models.overrides import read_config_fields
from creche.engine.options import Options

ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")
DTYPES = {"BF16": "bfloat16", "F16": "float16"}
# What config.json calls those of our fields that it names differently.
JSON_NAMES = {
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "layer_shapes": "shape for each layer",
    "layer_input_size": "hidden_size_per_layer_input",
    "layer_ropes": "rope for each layer",
    "attention_scale": "query_pre_attn_scalar ** -0.5",
    "logit_cap": "final_logit_softcapping",
    "windows": "sliding_window",
    "quant_format": "quantization_config",
}


@attrs.frozen
class Incumbent:
    """What is noted of the weights that are served, since their files may be overwritten or removed."""

    config: ModelConfig
    stored_dtype: str
    last_zeros: Mapping[str, int]
    stamps: Mapping[str, Stamp]

    @classmethod
    def read(cls, config: ModelConfig, files: Sequence[str]) -> "Incumbent":
        stored_dtype = _stored_dtype(config, files)  # first, since it refuses a damaged file
        return cls(config, stored_dtype, count_last_zeros(files), stamps_of(files))


@attrs.frozen
class Successor:
    checkpoint: Checkpoint
    options: Options  # with which to load it
    stamps: Mapping[str, Stamp]  # of its weights' files, from before any of them was read

    def check_untouched(self) -> None:
        for file, stamp in stamps_of(list(self.stamps)).items():
            if stamp != self.stamps[file]:
                raise StartupError(f"{Path(file).name} changed while it was checked: wait for its writer")


def find_successor(name: str, incumbent: Incumbent, options: Options) -> Successor:
    """Blocks. Raises `StartupError` for a folder that will not do."""
    folder = Path(os.path.abspath(os.path.expanduser(name)))  # which no hub name can be mistaken for
    _check_folder(name, folder)
    model_type = read_config_fields(folder, options.hf_overrides).get("model_type")
    options = attrs.evolve(
        options,
        load_format="auto",  # a training loop may start on dummy weights
        model_impl="transformers" if incumbent.config.foreign else "vllm",
        use_tqdm_on_load=False,
    )
    served_type = incumbent.config.wrapper or incumbent.config.model_type
    if not incumbent.config.foreign and model_type != served_type:
        raise _another_architecture("model_type", model_type, served_type)
    try:
        before = stamps_of([str(file) for file in folder.resolve().glob("*.safetensors") if file.is_file()])
        checkpoint = find_checkpoint(str(folder), attrs.evolve(options, tokenizer=None))
        files = [str(file) for file in checkpoint.files]
        stamps = {file: before.get(file, stamp) for file, stamp in stamps_of(files).items()}
        _check_alike(checkpoint.config, files, incumbent, options)
        _check_all_were_saved(stamps, incumbent)
        for file in files:
            check_written_to_the_end(file, incumbent.last_zeros)
    except (OSError, ValueError) as error:  # such as a file that its writer removed or cut short just now
        raise StartupError(f"cannot read {folder} ({error}): wait for its writer, or save it again") from error
    return Successor(checkpoint, options, stamps)


def architecture_of(config: ModelConfig) -> ModelConfig:
    """Without what only says where and how the weights are stored."""
    foreign = config.foreign and attrs.evolve(config.foreign, folder="", weights_entry=None)
    dense_layers = tuple(attrs.evolve(layer, file=None) for layer in config.dense_layers)
    return attrs.evolve(config, dtype="", foreign=foreign, dense_layers=dense_layers)


def _check_folder(name: str, folder: Path) -> None:
    if not (name and os.path.isdir(folder)):
        raise StartupError("there is no such folder on the server: give the one that holds config.json")
    if adapter := next((file for pattern in ADAPTER_FILES for file in folder.glob(pattern)), None):
        raise StartupError(
            f"it holds {adapter.name}, which an update would ignore: load it as an adapter, or merge it"
        )


def _check_alike(config: ModelConfig, files: Sequence[str], incumbent: Incumbent, options: Options) -> None:
    if difference := next(_differences(architecture_of(config), architecture_of(incumbent.config)), None):
        raise _another_architecture(*difference)
    stored_dtype = _stored_dtype(config, files)
    if options.dtype == "auto" and stored_dtype != incumbent.stored_dtype:  # the KV would change its type too
        raise StartupError(
            f"its weights are {stored_dtype}, and those that are served {incumbent.stored_dtype}: convert "
            f"them, or start creche with --dtype {incumbent.stored_dtype}, which takes weights of any type"
        )


def _check_all_were_saved(stamps: Mapping[str, Stamp], incumbent: Incumbent) -> None:
    """Between two of its shards, a save into the served folder leaves sound files of two different models."""
    stale = [file for file, stamp in stamps.items() if incumbent.stamps.get(file) == stamp]
    if 0 < len(stale) < len(stamps):
        raise StartupError(
            f"{stale[0]} is still the file that is served, while others are new: "
            "wait for the save to finish, or touch the file if it is meant to stay"
        )


def _differences(new: object, old: object, path: str = "") -> Iterator[tuple[str, object, object]]:
    if attrs.has(kind := type(old)) and isinstance(new, kind):
        for name in attrs.fields_dict(kind):
            inner = f"{path}.{name}" if path else JSON_NAMES.get(name, name)
            yield from _differences(getattr(new, name), getattr(old, name), inner)
    elif new != old:
        yield path, new, old


def _another_architecture(field: str, new: object, old: object) -> StartupError:
    return StartupError(
        f"its {field} is {new!r}, and that of the model that is served {old!r}: "
        "restart creche to serve another architecture"
    )


def _stored_dtype(config: ModelConfig, files: Sequence[str]) -> str:
    """The type that `--dtype auto` stands for."""
    if not files:
        return "bfloat16"  # as dummy weights are
    embedding = list_tensors(files).get(f"{EMBEDDING}.weight")
    if embedding is None or config.foreign:
        return config.dtype if config.dtype in DTYPES.values() else "float32"
    return DTYPES.get(embedding.dtype, "float32")
