"""What sentence-transformers' files say about a checkpoint, in the library's old and current spellings."""

from pathlib import Path, PurePath
from typing import Any

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import Dense, Size, convert, read_json
from creche.engine.pooler import Method
from creche.kernels.choice import Activation

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TEXT_SETTINGS = (
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
)
FILES = (MODULES, MODEL_SETTINGS, *TEXT_SETTINGS)

METHODS: dict[str, Method] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
DENSE_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
}


@attrs.frozen
class Module:
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library moves its classes about, but keeps their names. Another's class keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


@attrs.frozen
class ModelSettings:
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None  # a cross-encoder's

    @property
    def prompt(self) -> str:
        return (self.prompts or {}).get(self.default_prompt_name or "") or ""


@attrs.frozen
class TextSettings:
    max_seq_length: Size | None = None  # the library now saves it with the tokenizer instead
    do_lower_case: bool = False


@attrs.frozen
class Stages:
    """What follows the transformer."""

    modes: tuple[str, ...]  # of pooling, whose results the library joins
    includes_prompt: bool
    dense_layers: tuple[Dense, ...]
    normalizes: bool

    @property
    def method(self) -> Method:
        if len(self.modes) > 1 or self.modes[0] not in METHODS:
            raise StartupError(
                f"the checkpoint pools by {' and '.join(self.modes)}, which creche does not: use one that "
                f"pools by one of {', '.join(METHODS)}, or choose another way with --pooler-config"
            )
        return METHODS[self.modes[0]]


@attrs.frozen
class _PoolingFields:
    pooling_mode: str | tuple[str, ...] = ()
    include_prompt: bool = True


@attrs.frozen
class _DenseFields:
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"


def read_modules(folder: Path) -> list[Module]:
    return read_json(folder / MODULES, list[Module]) if (folder / MODULES).exists() else []


def read_model_settings(folder: Path) -> ModelSettings:
    path = folder / MODEL_SETTINGS
    return read_json(path, ModelSettings) if path.exists() else ModelSettings()


def read_text_settings(folder: Path) -> TextSettings:
    paths = (folder / name for name in TEXT_SETTINGS)
    return next((read_json(path, TextSettings) for path in paths if path.exists()), TextSettings())


def read_stages(folder: Path, width: int) -> Stages | None:
    """None if no module follows the transformer, whose states have `width`."""
    modules = [module for module in read_modules(folder) if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if kinds in ([], ["Transformer"]):
        return None
    usual = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    if kinds not in (usual, [*usual, "Normalize"]):
        raise StartupError(
            f"{folder / MODULES} lists {', '.join(kinds)}: "
            "creche runs a Transformer and Pooling, then any Dense layers, and then Normalize"
        )
    for module in modules:
        if PurePath(module.path).is_absolute() or ".." in PurePath(module.path).parts:
            raise StartupError(
                f"{folder / MODULES} has the path {module.path!r}: name a folder inside the model's"
            )
    dense_layers = []
    for module in modules[2 : len(usual)]:
        dense_layers.append(_read_dense(folder, module, width))
        width = dense_layers[-1].num_outputs
    path = folder / modules[1].path / "config.json"
    fields = read_json(path, dict[str, Any])
    pooling = convert(fields, _PoolingFields, path)
    modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    return Stages(
        modes or _old_modes(fields), pooling.include_prompt, tuple(dense_layers), "Normalize" in kinds
    )


def _old_modes(fields: dict[str, Any]) -> tuple[str, ...]:
    """There was a switch for each mode."""
    prefix = "pooling_mode_"
    chosen = [name.removeprefix(prefix) for name, is_on in fields.items() if name.startswith(prefix) and is_on]
    return tuple(OLD_MODES.get(name, name) for name in chosen) or ("mean",)


def _read_dense(folder: Path, module: Module, width: int) -> Dense:
    path = folder / module.path / "config.json"
    raw = read_json(path, _DenseFields)
    activation = raw.activation_function.rpartition(".")[2]
    if activation not in DENSE_ACTIVATIONS or raw.use_residual or raw.module_input_name != "sentence_embedding":
        raise StartupError(
            f"{path} is not supported: a dense layer must take the pooled vector, have no residual, "
            f"and end in one of {', '.join(DENSE_ACTIVATIONS)}"
        )
    if raw.in_features != width:
        raise StartupError(f"{path} is inconsistent: in_features is {raw.in_features}, but it is given {width}")
    return Dense(
        f"{PurePath(module.path).name}.linear",
        num_inputs=width,
        num_outputs=raw.out_features,
        has_bias=raw.bias,
        activation=DENSE_ACTIVATIONS[activation],
        file=f"{module.path}/model.safetensors",
    )
