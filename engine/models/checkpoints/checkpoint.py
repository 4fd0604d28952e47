"""From a model's name to its config and its files."""

import logging
from pathlib import Path
from typing import Any

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.adapters import settings as adapter_settings
from creche.engine.models.adapters.reading import read_from
from creche.engine.models.adapters.targets import check_takes_adapters
from creche.engine.models.caches.specs import fit_block_size
from creche.engine.models.checkpoints.files import (
    check_has_config,
    choose_dense_files,
    choose_weight_files,
    has_own_weights,
)
from creche.engine.models.checkpoints.generation import read_generation_config
from creche.engine.models.checkpoints.hub import (
    MODULE_CONFIGS,
    TEMPLATE_FILES,
    Repository,
    check_cached,
    fetch,
    open_repository,
)
from creche.engine.models.checkpoints.tying import settle_tying
from creche.engine.models.config import GenerationConfig, ModelConfig, read_json
from creche.engine.models.overrides import read_config_fields
from creche.engine.models.pooling import sentence_files
from creche.engine.models.recognition import read_model_config
from creche.engine.options import MAX_LORA_RANK, Options
from creche.engine.tuning import Adapter

log = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@attrs.frozen
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    config: ModelConfig
    generation: GenerationConfig
    files: tuple[Path, ...]  # of the weights
    adapter: Adapter | None = None  # for every request: the model that was named is one, or has one beside it

    def overrides(self, options: Options) -> dict[str, Any]:
        """The options that make room for the adapter, and for any recurrent state."""
        overrides: dict[str, Any] = {}
        if (block_size := fit_block_size(self.config, options.block_size)) > options.block_size:
            overrides["block_size"] = block_size
        if self.adapter is not None:
            overrides |= {"enable_lora": True, "max_lora_rank": max(options.max_lora_rank, self.adapter.rank)}
        return overrides


def find_checkpoint(model: str, options: Options) -> Checkpoint:
    """Blocks while it downloads. A model that cannot run is refused before its weights are fetched."""
    named = repository = open_repository(model, options)
    check_cached(named, [adapter_settings.FILE], options)
    tuned = named if adapter_settings.FILE in named.files else None
    if tuned and not has_own_weights(tuned):
        repository = _open_base(tuned, options)
    elif tuned:
        log.warning("%s has an adapter beside its weights, which is applied to every request", model)
    check_cached(
        repository, ["config.json", "generation_config.json", *sentence_files.FILES, MODULE_CONFIGS], options
    )
    check_has_config(repository)
    folder = repository.folder
    config = read_model_config(folder, options.hf_overrides, options)
    if tuned or options.enable_lora:
        check_takes_adapters(config, f"the adapter in {model}" if tuned else "--enable-lora")
    adapter = read_from(tuned, config, options, max_rank=MAX_LORA_RANK) if tuned else None
    generation = read_generation_config(folder, options, tuned.folder if tuned else None)
    has_tokenizer = "tokenizer_config.json" in named.files and named.files.intersection(TOKENIZER_FILES)
    tokenizer_folder = _find_tokenizer(named if has_tokenizer else repository, options)
    if options.load_format == "dummy":
        return Checkpoint(folder, tokenizer_folder, config, generation, files=(), adapter=adapter)

    entry = read_config_fields(folder, options.hf_overrides).get("transformers_weights")
    chosen = choose_weight_files(repository, entry)
    if config.foreign and not chosen.entry:
        raise StartupError(
            f"{model} has shards but no index of them, which transformers needs: download or save it again"
        )
    files = fetch(repository, chosen.names + choose_dense_files(repository, config.dense_layers), options)
    if config.foreign:
        config = attrs.evolve(config, foreign=attrs.evolve(config.foreign, weights_entry=chosen.entry))
    elif config.pooler is None:
        config = settle_tying(config, files)
    return Checkpoint(folder, tokenizer_folder, config, generation, files=files, adapter=adapter)


def _open_base(tuned: Repository, options: Options) -> Repository:
    settings = adapter_settings.read_settings(tuned.folder)
    remedy = f"serve its base model with --enable-lora --lora-modules NAME={tuned.name}"
    if not (name := settings.base_model_name_or_path):
        raise StartupError(f"{tuned.name} is an adapter, and does not name its base model: {remedy}")
    try:
        base = open_repository(name, attrs.evolve(options, revision=settings.revision))
    except StartupError as error:
        raise StartupError(f"{tuned.name} is an adapter, whose base {error}. Or {remedy}") from error
    if adapter_settings.FILE in base.files:
        raise StartupError(
            f"{tuned.name} is an adapter on another, in {name}: merge that one into its own base"
        )
    return base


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
