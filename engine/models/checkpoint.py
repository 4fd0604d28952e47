"""From a model's name to its config and its files."""

from pathlib import Path
from typing import Any

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import GenerationConfig, ModelConfig, read_json
from creche.engine.models.files import check_has_config, choose_dense_files, choose_weight_files
from creche.engine.models.generation import read_generation_config
from creche.engine.models.hub import (
    MODULE_CONFIGS,
    TEMPLATE_FILES,
    Repository,
    check_cached,
    fetch,
    open_repository,
)
from creche.engine.models.overrides import read_config_fields
from creche.engine.models.pooling import sentence_files
from creche.engine.models.recognition import read_model_config
from creche.engine.models.tying import settle_tying
from creche.engine.options import Options


@attrs.frozen
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    config: ModelConfig
    generation: GenerationConfig
    files: tuple[Path, ...]  # of the weights


def find_checkpoint(model: str, options: Options) -> Checkpoint:
    """Blocks while it downloads. A model that cannot run is refused before its weights are fetched."""
    repository = open_repository(model, options)
    check_cached(
        repository, ["config.json", "generation_config.json", *sentence_files.FILES, MODULE_CONFIGS], options
    )
    check_has_config(repository)
    folder = repository.folder
    config = read_model_config(folder, options.hf_overrides, options)
    generation = read_generation_config(folder, options)
    tokenizer_folder = _find_tokenizer(repository, options)
    if options.load_format == "dummy":
        return Checkpoint(folder, tokenizer_folder, config, generation, files=())

    named = read_config_fields(folder, options.hf_overrides).get("transformers_weights")
    chosen = choose_weight_files(repository, named)
    if config.foreign and not chosen.entry:
        raise StartupError(
            f"{model} has shards but no index of them, which transformers needs: download or save it again"
        )
    files = fetch(repository, chosen.names + choose_dense_files(repository, config.dense_layers), options)
    if config.foreign:
        config = attrs.evolve(config, foreign=attrs.evolve(config.foreign, weights_entry=chosen.entry))
    elif config.pooler is None:
        config = settle_tying(config, files)
    return Checkpoint(folder, tokenizer_folder, config, generation, files=files)


def _find_tokenizer(repository: Repository, options: Options) -> Path:
    if options.tokenizer not in (None, repository.name):
        repository = open_repository(str(options.tokenizer), attrs.evolve(options, revision=None))
    if repository.outage:
        # A tokenizer loads without any one of these, and then gives other tokens or other prompts.
        needed = ["tokenizer_config.json", "tokenizer.json", *(() if options.chat_template else TEMPLATE_FILES)]
        settings = repository.folder / needed[0]
        if not (settings.is_file() and "added_tokens_decoder" in read_json(settings, dict[str, Any])):
            needed += ["special_tokens_map.json", "added_tokens.json"]  # where older checkpoints keep those
        check_cached(repository, needed, options)
    return repository.folder
