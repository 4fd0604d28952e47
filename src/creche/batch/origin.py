"""What a run's answers come from: an input, a model and settings. Only the same three may add to its output.

Every row carries their digests, so these are a stored format. If they change, no unfinished output can go on.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

import creche
from creche.batch.errors import trying_to
from creche.engine.models.adapters.reading import read_listed
from creche.engine.models.checkpoints.checkpoint import Checkpoint
from creche.http.options import ServerOptions

DIGITS = 12  # kept of each digest; they guard against accidents, not forgery
CONFIG_FILES = (
    *("config.json", "modules.json", "[0-9]_*/config.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json"),
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.txt", "vocab.json", "merges.txt"),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "additional_chat_templates/*.jinja",
    ),
)
# The options that may differ when a run goes on. Any other counts, so a new one is safe by default.
MAY_DIFFER = {
    # These say where the model's files are, and the files themselves count.
    *("revision", "download_dir", "hf_token", "tokenizer", "generation_config", "lora_modules"),
    # Speed and memory.
    *("num_threads", "block_size", "num_gpu_blocks_override", "gpu_memory_utilization", "enforce_eager"),
    *("data_parallel_size", "distributed_executor_backend", "worker_use_ray", "max_num_seqs"),
    *("max_num_batched_tokens", "enable_prefix_caching", "enable_chunked_prefill", "speculation"),
    *("num_scheduler_steps", "disable_async_output_proc", "preemption_mode", "swap_space"),
    *("scheduling_policy", "priority_aging", "priority_share", "max_stored_bytes", "max_loras"),
    # Limits, which can refuse a line but cannot change its answer.
    *("max_num_queued_reqs", "max_logprobs", "max_body_bytes", "max_buffered_bytes", "request_timeout"),
    *("enable_lora", "max_lora_rank"),
    # Supervision and logs.
    *("placement_timeout", "step_timeout", "load_timeout", "max_restarts"),
    *("use_tqdm_on_load", "disable_log_stats", "disable_log_requests", "log_format", "otlp_traces_endpoint"),
}


def _shorten(digest: str) -> str:
    return digest[:DIGITS]


@attrs.frozen
class Origin:
    input: str = attrs.field(converter=_shorten)
    model: str = attrs.field(converter=_shorten)
    settings: str = attrs.field(converter=_shorten)


def model_digest(checkpoint: Checkpoint, options: creche.Options) -> str:
    """This reads all of the weights, since a fine-tuned model may differ in nothing else."""
    small = [
        *(path for pattern in CONFIG_FILES for path in checkpoint.folder.glob(pattern)),
        *(path for pattern in TOKENIZER_FILES for path in checkpoint.tokenizer_folder.glob(pattern)),
    ]
    with trying_to("read the model"), ThreadPoolExecutor() as threads:
        digests = sorted(threads.map(_file_digest, [*checkpoint.files, *filter(Path.is_file, small)]))
    listed = read_listed(checkpoint.config, attrs.evolve(options, **checkpoint.overrides(options)))
    adapters = {name: adapter.digest for name, adapter in listed}
    if checkpoint.adapter:
        adapters[""] = checkpoint.adapter.digest
    return _digest([digests, _without_defaults(checkpoint.generation), *([adapters] if adapters else [])])


def settings_digest(model_names: Sequence[str], options: creche.Options, server: ServerOptions) -> str:
    given = _without_defaults(options) | _without_defaults(server)
    settings = {name: value for name, value in given.items() if name not in MAY_DIFFER}
    if options.chat_template and os.path.isfile(path := os.path.expanduser(options.chat_template)):
        with trying_to(f"read {path}"):
            settings["chat_template"] = _file_digest(Path(path))
    return _digest(settings | {"served_model_name": model_names, "seed": options.seed or 0})


def _without_defaults(value: Any) -> dict[str, Any]:
    """The fields that are not at their defaults. So a field that a later release adds changes no digest."""
    return attrs.asdict(value, filter=lambda field, given: given != field.default)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
