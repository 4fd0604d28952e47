"""Giving a model's config its pooler, its dense layers and its limit on length."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import Dense, ModelConfig, Size, convert, read_json
from creche.engine.models.families import ENCODERS
from creche.engine.models.pooling.flags import read_pooler_flag
from creche.engine.models.pooling.sentence_files import (
    Stages,
    read_model_settings,
    read_modules,
    read_stages,
    read_text_settings,
)
from creche.engine.options import MAX_BATCHED_TOKENS, Options
from creche.engine.pooler import HostActivation, Method, Pooler, Task

SCORE_ACTIVATIONS: dict[str, HostActivation | None] = {
    "Identity": None,
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}


@attrs.frozen
class _Fields:
    """What config.json says about the model's output."""

    id2label: dict[str, str | int | float] | None = None
    num_labels: Size = 2
    problem_type: str | None = None
    matryoshka_dimensions: tuple[Size, ...] | None = None
    sentence_transformers: dict[str, Any] | None = None  # it holds `activation_fn`, the newer name of the next
    sbert_ce_default_activation_function: str | None = None

    def labels(self, count: int) -> tuple[str, ...]:
        return tuple(str((self.id2label or {}).get(str(index), f"LABEL_{index}")) for index in range(count))


def with_pooler(
    config: ModelConfig, task: Task, folder: Path, fields: Mapping[str, Any], options: Options
) -> ModelConfig:
    raw, flag = convert(fields, _Fields, folder / "config.json"), read_pooler_flag(options)
    settings, text = read_model_settings(folder), read_text_settings(folder)
    stages = read_stages(folder, config.hidden_size)
    if stages and (task == "classify") != (settings.model_type == "CrossEncoder"):
        stages = None  # they are for the other task
    if stages and settings.prompt and not stages.includes_prompt:
        raise StartupError(
            "the checkpoint leaves its default prompt out of the pooling, which creche does not: "
            "use one whose include_prompt is true"
        )
    dense_layers = stages.dense_layers if stages else _classifier(config, raw) if task == "classify" else ()
    width = dense_layers[-1].num_outputs if dense_layers else config.hidden_size

    usual: Method = "cls" if config.encoding else "last"
    pooler = Pooler(
        task=task,
        method=flag.method or (stages.method if stages else usual),
        width=width,
        bidirectional=config.encoding is not None,
        has_token_types=config.encoding is not None and config.encoding.num_types > 1,
        prefix=settings.prompt,
        lowercase=text.do_lower_case,
    )
    if task == "embed":
        pooler = _embedder(pooler, raw, stages, flag.dimensions or min(settings.truncate_dim or width, width))
    elif flag.dimensions:
        raise StartupError("--pooler-config sets dimensions, but this model classifies: leave them out")
    else:
        activation = _score_activation(raw, settings.activation_fn, width)
        pooler = attrs.evolve(pooler, activation=activation, labels=raw.labels(width))
    if flag.use_activation is not None:
        wanted = pooler.activation or ("normalize" if task == "embed" else _usual_activation(raw, width))
        pooler = attrs.evolve(pooler, activation=wanted if flag.use_activation else None)

    # `--max-model-len` may go past the length that the model was tuned for, as far as it has positions.
    tuned = None if options.max_model_len else text.max_seq_length or _tokenizer_limit(folder, config)
    limits = config.context_length, tuned, MAX_BATCHED_TOKENS if pooler.needs_whole_prompt else None
    return attrs.evolve(
        config,
        context_length=min(filter(None, limits)),
        pooler=pooler,
        dense_layers=dense_layers,
    )


def _classifier(config: ModelConfig, raw: _Fields) -> tuple[Dense, ...]:
    """The head of transformers' ...ForSequenceClassification."""
    hidden, count = config.hidden_size, len(raw.id2label or ()) or raw.num_labels
    if not config.encoding:
        return (Dense("score", hidden, count, has_bias=False),)
    first, second = ENCODERS[config.model_type].classifier
    return Dense(first, hidden, hidden, activation="tanh"), Dense(second, hidden, count)


def _embedder(pooler: Pooler, raw: _Fields, stages: Stages | None, width: int) -> Pooler:
    sizes = raw.matryoshka_dimensions or ()
    if width > pooler.width or (sizes and width not in (*sizes, pooler.width)):
        allowed = f"one of {', '.join(map(str, sizes))}" if sizes else f"at most {pooler.width}"
        raise StartupError(f"this model's embeddings cannot be cut to {width} dimensions: give {allowed}")
    return attrs.evolve(
        pooler,
        width=width,
        activation="normalize" if stages is None or stages.normalizes else None,
        dimensions=tuple(size for size in sizes if size <= width),
    )


def _score_activation(raw: _Fields, saved: str | None, num_labels: int) -> HostActivation | None:
    path = saved or (raw.sentence_transformers or {}).get("activation_fn")
    if not (path := path or raw.sbert_ce_default_activation_function):
        return None if raw.problem_type == "regression" else _usual_activation(raw, num_labels)
    if (name := str(path).rpartition(".")[2]) not in SCORE_ACTIVATIONS:
        raise StartupError(
            f"the checkpoint passes its scores through {path}: use one of {', '.join(SCORE_ACTIVATIONS)}"
        )
    return SCORE_ACTIVATIONS[name]


def _usual_activation(raw: _Fields, num_labels: int) -> HostActivation:
    return "sigmoid" if num_labels == 1 or raw.problem_type == "multi_label_classification" else "softmax"


def _tokenizer_limit(folder: Path, config: ModelConfig) -> int | None:
    """Where sentence-transformers looks next. A plain decoder keeps the limit that it generates with."""
    path = folder / "tokenizer_config.json"
    if not (path.exists() and (config.encoding or read_modules(folder))):
        return None
    limit = read_json(path, dict[str, Any]).get("model_max_length")
    return limit if isinstance(limit, int) and limit > 0 else None
