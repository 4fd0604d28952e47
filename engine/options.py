"""The engine's options: the one source of `open_engine`'s keywords, the flags and docs/options.md."""

from typing import Any

import attrs

from creche.engine import checks
from creche.engine.errors import StartupError


def option(default: Any, check: checks.Check, help: str, *, env: str | None = None) -> Any:
    """`env` names a variable that the command line falls back on."""
    return attrs.field(
        default=default, validator=check, repr=not check.secret, metadata={"help": help, "env": env}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class OptionGroup:
    @staticmethod
    def refusal(name: str, problem: str) -> Exception:
        return StartupError(f"{flag(name)} {problem}")


@attrs.frozen(kw_only=True)
class Options(OptionGroup):
    revision: str | None = option(None, checks.text(256), "The branch, tag or commit of a hub model.")
    download_dir: str | None = option(
        None, checks.text(4096), "Where to keep hub models, instead of the Hugging Face cache."
    )
    dtype: str = option(
        "auto",
        checks.one_of("auto", "half", "float16", "bfloat16", "float32"),
        "`auto` keeps the checkpoint's weights and stores KV in their type. `float32` keeps the weights too, "
        "with KV in fp32. A 16-bit type converts both. Activations on a CPU are always fp32.",
    )
    kernels: str = option(
        "auto",
        checks.one_of("auto", "avx512", "avx2", "portable", "reference"),
        "The back end. `auto` takes the fastest that this machine runs; `reference` is plain torch.",
    )
    num_threads: int | None = option(
        None, checks.integer(1, 1024), "Threads for the model. By default, one per core that it may use."
    )
    seed: int | None = option(
        None, checks.integer(0, 2**64 - 1), "Seeds the seeds given to requests that bring none."
    )
    use_tqdm_on_load: bool = option(True, checks.BOOLEAN, "Show a progress bar while the weights load.")

    max_model_len: int | None = option(
        None,
        checks.integer(2),
        "The most tokens in a prompt and its answer together. By default the model's context, or the size "
        "of the pool if that is less.",
    )
    block_size: int = option(16, checks.integer(1, 1024), "Tokens in a KV block: a multiple of 16 on a CPU.")
    num_gpu_blocks_override: int | None = option(
        None,
        checks.integer(1),
        "Blocks in the pool, on any device. By default, what half of the memory left after the weights holds.",
    )
    max_num_seqs: int = option(256, checks.integer(1, 65536), "The most choices that run at once.")
    max_num_batched_tokens: int = option(
        2048,
        checks.integer(1, 65536),
        "The most tokens in a step. Prompt chunks are also sized to keep a step near a quarter of a second.",
    )
    max_num_queued_reqs: int = option(
        4096, checks.integer(1), "The most choices in the engine, running ones included. More are refused."
    )
    request_timeout: float | None = option(
        None,
        checks.number(0, above=True),
        "Seconds that a request may take, queueing included. A request's own `timeout` can only shorten it.",
    )

    enable_prefix_caching: bool = option(True, checks.BOOLEAN, "Reuse the KV of prefixes seen before.")
    enable_chunked_prefill: bool = option(
        True, checks.BOOLEAN, "Let prompt chunks share steps with decoding. If off, the two take turns."
    )
    num_scheduler_steps: int = option(
        2, checks.integer(1, 64), "Steps kept queued at the device. 1 is synchronous."
    )
    disable_async_output_proc: bool = option(
        False, checks.BOOLEAN, "Apply each step's result before planning the next: a depth of 1."
    )
    preemption_mode: str = option(
        "recompute",
        checks.one_of("recompute", "swap"),
        "Whether a preempted request's KV is dropped or copied to the swap space.",
    )
    swap_space: float = option(4.0, checks.number(0, 2**20), "GiB of host memory for `swap` preemption.")
    scheduling_policy: str = option(
        "priority", checks.one_of("priority", "fcfs"), "`fcfs` refuses requests with a non-zero priority."
    )
    priority_aging: float = option(
        30.0, checks.number(0, 1e6, above=True), "Seconds of waiting that are worth one level of priority."
    )
    priority_share: float = option(
        0.85,
        checks.number(0, 0.99),
        "The share of its solo speed that an urgent request keeps among less urgent ones. 0 protects nothing.",
    )

    step_timeout: float = option(
        60.0,
        checks.number(0, 1e9, above=True),
        "Seconds that one step may run before its worker is replaced. Time in a queue does not count.",
        env="VLLM_ENGINE_ITERATION_TIMEOUT_S",
    )
    load_timeout: float = option(
        1800.0,
        checks.number(0, above=True),
        "Seconds that a worker may take to load and warm up, after the download.",
    )
    max_restarts: int = option(
        10,
        checks.integer(0, 10**6),
        "Worker restarts in a short time before the engine gives up. See operations.md.",
    )

    @property
    def depth(self) -> int:
        return 1 if self.disable_async_output_proc else self.num_scheduler_steps

    @property
    def num_slots(self) -> int:
        """Every resident must be able to put a token in every step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)
