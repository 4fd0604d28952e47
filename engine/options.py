"""The engine's options: the one source of `open_engine`'s keywords, the flags and docs/options.md."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs

from creche.engine import checks
from creche.engine.errors import StartupError

# vLLM's names for quant formats, which `--quantization` also accepts.
QUANT_FORMATS = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16", "compressed-tensors"),
    *("fp8", "fp8_per_channel", "fp8_per_block", "mxfp4"),
)
MAX_BATCHED_TOKENS = 65536
# The most alternatives for a token, whatever `--max-logprobs` says. On a GPU each takes a pass over the logits,
# which the step's other rows wait for, and on the host each takes 128 bytes of the budget.
MAX_LOGPROBS = 1024
MAX_LORA_RANK = 512


def option(
    default: Any,
    check: checks.Check,
    help: str,
    *,
    env: str | None = None,
    synonyms: Mapping[str, str] | None = None,
    converter: Callable[[Any], object] | None = None,
) -> Any:
    """A field of an `OptionGroup`.

    `env` names an environment variable that the command line falls back on. `synonyms` maps other names for
    values to ours, so that no other code meets them.
    """

    def usual_name(value: object) -> object:
        return synonyms.get(value, value) if synonyms and isinstance(value, str) else value

    return attrs.field(
        default=default,
        converter=usual_name if synonyms else converter,
        validator=check,
        repr=not check.secret,
        metadata={"help": help, "env": env, "synonyms": synonyms or {}},
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _lora_modules(given: object) -> object:
    """Brings each form to a tuple of NAME=PATH. What is in no known form is left for the validator."""
    if isinstance(given, Mapping):
        given = [{"name": name, "path": path} for name, path in given.items()]
    items = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(items, list | tuple):
        return given
    return tuple(_lora_module(item) for item in items if item != "")  # Helm charts pass an empty word for none


def _lora_module(item: object) -> object:
    try:
        fields = json.loads(item) if isinstance(item, str) else item
    except (ValueError, RecursionError):
        return item
    # vLLM shows a `base_model_name` in its list of models. Here an adapter's parent is always the served model.
    if not isinstance(fields, Mapping) or fields.keys() - {"base_model_name"} != {"name", "path"}:
        return item
    name, path = fields["name"], fields["path"]
    is_valid = isinstance(name, str) and "=" not in name and isinstance(path, str | os.PathLike)
    return f"{name}={os.fspath(path)}" if is_valid else item


LORA_MODULE = checks.Check(
    """NAME=PATH or {"name": NAME, "path": PATH}, with no = in the name""",
    lambda x: checks.text(8192).accepts(x) and all(x.partition("=")) and not x.lstrip().startswith("{"),
)
SKIPPED_LAYER = checks.Check(
    "a layer's number or sliding_window",
    lambda x: isinstance(x, str) and bool(re.fullmatch("[0-9]{1,9}|sliding_window", x)),
)


def _words(given: object) -> object:
    return tuple(map(str, given)) if isinstance(given, list | tuple | range) else given


class OptionGroup:
    SECTIONS: ClassVar[dict[str, str]]  # the headings of --help, each keyed by the first field under it

    @staticmethod
    def refusal(name: str, problem: str) -> Exception:
        return StartupError(f"{flag(name)} {problem}")


@attrs.frozen(kw_only=True)
class Options(OptionGroup):
    SECTIONS: ClassVar = {
        "revision": "Model",
        "max_model_len": "Capacity",
        "enable_prefix_caching": "Scheduling",
        "enable_lora": "Adapters",
        "step_timeout": "Supervision",
        "kv_cache_dtype": "KV cache",
    }

    revision: str | None = option(None, checks.text(256), "The branch, tag or commit of a hub model.")
    download_dir: str | None = option(
        None, checks.text(4096), "Where to keep hub models, instead of the Hugging Face cache."
    )
    hf_token: str | None = option(
        None, checks.SECRET, "The token for the hub. By default HF_TOKEN, or that of `hf auth login`."
    )
    tokenizer: str | None = option(None, checks.text(4096), "A hub name or folder to take the tokenizer from.")
    trust_remote_code: bool = option(
        False, checks.BOOLEAN, "Let the checkpoint's own model and tokenizer code run."
    )
    chat_template: str | None = option(None, checks.text(1 << 20), "A Jinja chat template, or a file of one.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, checks.OBJECT, "Variables for the chat template, unless a request gives its own."
    )
    hf_overrides: dict[str, Any] | None = option(
        None, checks.OBJECT, "Fields that replace those of config.json."
    )
    generation_config: str = option(
        "auto",
        checks.text(4096),
        "Where sampling defaults come from: `auto` is the model, `vllm` nowhere, else a folder.",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, checks.OBJECT, "Sampling defaults that replace those of `--generation-config`."
    )
    load_format: str = option(
        "auto",
        checks.one_of("auto", "safetensors", "dummy"),
        "`dummy` makes up the weights from the config.",
        # These are vLLM's other readers of the same files.
        synonyms=dict.fromkeys(("hf", "fastsafetensors", "instanttensor", "runai_streamer"), "safetensors"),
    )
    quantization: str | None = option(
        None,
        checks.one_of("int8", "int4", *QUANT_FORMATS, "none", "None"),
        "`int8` and `int4` quantize the weights as they load, and multiply in integers. `fp8` and its "
        "kin round them to 8-bit floats. A quantized checkpoint is recognized without this flag, which then "
        "only has to agree.",
        synonyms={
            "auto_awq": "awq",
            "auto_gptq": "gptq",
            "compressed_tensors": "compressed-tensors",
            "fp8_per_tensor": "fp8",
            "gpt_oss_mxfp4": "mxfp4",
        },
    )
    model_impl: str = option(
        "auto",
        checks.one_of("auto", "vllm", "transformers"),
        "`vllm` is creche's own decoder. `auto` uses it if it can, and else the model's code in transformers.",
    )
    runner: str = option(
        "auto",
        checks.one_of("auto", "generate", "pooling"),
        "Whether the model generates text, or gives embeddings or scores. `auto` goes by the checkpoint.",
    )
    convert: str = option(
        "auto",
        checks.one_of("auto", "none", "embed", "classify"),
        "The task of a pooling model, if it is not the checkpoint's own. `embed` drops any head.",
    )
    pooler_config: dict[str, Any] | None = option(
        None,
        checks.OBJECT,
        "Replaces the checkpoint's `pooling_type` (CLS, MEAN, MAX or LAST), `use_activation` or `dimensions`.",
    )
    device: str = option(
        "auto",
        checks.one_of("auto", "cpu", "cuda"),
        "`auto` takes an NVIDIA GPU if there is one, unless another option needs a CPU.",
    )
    deterministic: bool = option(
        True, checks.BOOLEAN, "Off, a GPU may use cuBLAS, and answers may change with their company."
    )
    dtype: str = option(
        "auto",
        checks.one_of("auto", "half", "float16", "bfloat16", "float32"),
        "`auto` keeps the checkpoint's weights and stores KV in their type. `float32` keeps the weights too, "
        "with KV in fp32, and never rounds their inputs to bf16. A 16-bit type converts both.",
        synonyms={"float": "float32"},
    )
    kernels: str = option(
        "auto",
        checks.one_of(
            "auto", "avx512bf16", "avx512vnni", "avx512", "avx2", "dotprod", "portable", "reference", "triton"
        ),
        "The back end. `auto` takes the fastest that this machine runs; `reference` is plain torch; "
        "`triton` runs on a CPU under TRITON_INTERPRET=1.",
    )
    num_threads: int | None = option(
        None,
        checks.integer(1, 1024),
        "Threads for the model, which the ranks on a machine divide. By default, one per core that it may use.",
    )
    seed: int | None = option(
        None, checks.integer(0, 2**64 - 1), "Seeds the seeds given to requests that bring none."
    )
    logprobs_mode: str = option(
        "raw_logprobs",
        checks.one_of("raw_logprobs", "raw_logits"),
        "`raw_logits` reports the model's logits wherever a reply has logprobs.",
    )
    use_tqdm_on_load: bool = option(True, checks.BOOLEAN, "Show a progress bar while the weights load.")

    max_model_len: int | None = option(
        None,
        checks.integer(2),
        "The most tokens in a prompt and its answer together. By default the model's context, or the size "
        "of the pool if that is less.",
    )
    block_size: int = option(
        16,
        checks.integer(1, 1024),
        "Tokens in a KV block: a multiple of 16 on a CPU. A recurrent model raises it.",
    )
    num_gpu_blocks_override: int | None = option(
        None,
        checks.integer(1),
        "Blocks in the pool, on any device. On a CPU, the default fills half of what the weights leave.",
    )
    gpu_memory_utilization: float | None = option(
        None,
        checks.number(0, 1, above=True),
        "The share of a GPU's memory for weights, buffers and the pool: 0.9 by default.",
    )
    enforce_eager: bool = option(
        False, checks.BOOLEAN, "On a GPU, launch kernels one by one instead of replaying CUDA graphs."
    )
    tensor_parallel_size: int = option(
        1,
        checks.integer(1, 1024),
        "Ranks that share the model: a GPU each, or a part of the CPU. See scaling.md.",
    )
    data_parallel_size: int = option(
        1,
        checks.integer(1, 64),
        "Replicas of the model behind this one server, each with its own ranks, pool and restarts.",
    )
    distributed_executor_backend: str | None = option(
        None,
        checks.one_of("mp", "uni", "ray"),
        "`mp`, the default, runs the ranks on this machine, and `uni` just one. `ray` runs them on the "
        "cluster at RAY_ADDRESS, or else on a local one.",
    )
    worker_use_ray: bool = option(False, checks.BOOLEAN, "The same as `--distributed-executor-backend ray`.")
    placement_timeout: float = option(
        60.0,
        checks.number(0, 1e6, above=True),
        "Seconds to wait for Ray to answer, and to find room for the ranks.",
    )
    max_num_seqs: int = option(256, checks.integer(1, 65536), "The most choices that run at once on a replica.")
    max_num_batched_tokens: int = option(
        2048,
        checks.integer(1, MAX_BATCHED_TOKENS),
        "The most tokens in a step. Prompt chunks are also sized to keep a step near a quarter of a second.",
    )
    max_num_queued_reqs: int = option(
        4096, checks.integer(1), "The most choices in the engine, running ones included. More are refused."
    )
    max_logprobs: int = option(
        20,
        checks.integer(-1),
        f"The most alternatives that a request may ask for with each token. -1, or more than {MAX_LOGPROBS}, "
        f"means {MAX_LOGPROBS}. A request that asks for hundreds slows the others.",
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
    speculation: bool = option(
        True, checks.BOOLEAN, "Guess the next tokens, and check several in one step. No answer changes."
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

    enable_lora: bool = option(False, checks.BOOLEAN, "Serve LoRA adapters beside the model. See adapters.md.")
    lora_modules: tuple[str, ...] = option(
        (),
        checks.several(LORA_MODULE, 1024),
        "Adapters to load at the start: NAME=PATH for each, or a JSON object with its `name` and `path`. "
        "In Python, a dict of paths by name will do.",
        converter=_lora_modules,
    )
    max_loras: int = option(4, checks.integer(1, 256), "The most adapters in a step. Any others take turns.")
    max_lora_rank: int = option(
        16, checks.integer(1, MAX_LORA_RANK), "The highest rank that an adapter may have."
    )

    step_timeout: float = option(
        60.0,
        checks.number(0, 1e9, above=True),
        "The most seconds that a step may run before its worker is replaced. A quick one gets less.",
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
    disable_log_stats: bool = option(False, checks.BOOLEAN, "Do not log statistics every 10 s while busy.")

    kv_cache_dtype: str = option(
        "auto",
        checks.one_of("auto", "fp8", "fp8_e5m2", "float16", "bfloat16"),
        "The type of the KV. `auto` follows `--dtype`. 8 bits hold twice the tokens of 16, and move answers a "
        "little: see quantization.md.",
        synonyms={"fp8_e4m3": "fp8", "half": "float16"},
    )
    kv_cache_dtype_skip_layers: tuple[str, ...] = option(
        (),
        checks.several(SKIPPED_LAYER, 4096),
        "Layers that `--kv-cache-dtype` leaves alone: their numbers, from 0, or `sliding_window` for all that "
        "have one.",
        converter=_words,
    )

    def __attrs_post_init__(self) -> None:
        backend = self.distributed_executor_backend
        if self.worker_use_ray and backend not in (None, "ray"):
            raise self.refusal(
                "worker_use_ray", f"cannot be combined with --distributed-executor-backend {backend}"
            )
        if backend == "uni" and self.tensor_parallel_size > 1:
            raise self.refusal("distributed_executor_backend", "uni runs one rank: use mp for more")
        if self.lora_modules and not self.enable_lora:
            raise self.refusal("lora_modules", "needs --enable-lora")
        for name, count in Counter(module.partition("=")[0] for module in self.lora_modules).items():
            if count > 1:
                raise self.refusal("lora_modules", f"has the name {name!r} more than once")

    @property
    def num_adapter_slots(self) -> int:
        return self.max_loras if self.enable_lora else 0

    @property
    def adapter_sources(self) -> dict[str, str]:
        """`lora_modules`, by name."""
        return {name: source for name, _, source in (module.partition("=") for module in self.lora_modules)}

    def idle_flags(self, on_gpu: bool = False) -> list[str]:
        """The flags that were set but have no effect on this kind of device."""
        idle = ["num_threads"] if on_gpu else ["gpu_memory_utilization", "enforce_eager"]
        if self.tensor_parallel_size == 1 and not self.uses_ray:
            idle.append("distributed_executor_backend")
        flags = [flag(name) for name in idle if getattr(self, name)]
        return flags if on_gpu or self.deterministic else [*flags, "--no-deterministic"]

    def notices(self, on_gpu: bool = False) -> list[str]:
        kind = "GPU" if on_gpu else "CPU"
        workers = f"one {kind} worker" if self.num_workers == 1 else f"{kind} workers"
        notices = [f"{name} has no effect on {workers}" for name in self.idle_flags(on_gpu)]
        if self.kv_cache_dtype_skip_layers and self.kv_cache_dtype == "auto":
            notices.append("--kv-cache-dtype-skip-layers has no effect without --kv-cache-dtype")
        if self.logprobs_limit != self.max_logprobs:
            notices.append(f"--max-logprobs is lowered to {MAX_LOGPROBS}, the most that creche reports")
        return notices

    @property
    def logprobs_limit(self) -> int:
        return MAX_LOGPROBS if self.max_logprobs == -1 else min(self.max_logprobs, MAX_LOGPROBS)

    @property
    def reports_logits(self) -> bool:
        return self.logprobs_mode == "raw_logits"

    @property
    def num_workers(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size

    @property
    def parallel_flags(self) -> str:
        """Those that ask for more than one worker, for messages."""
        sizes = {name: getattr(self, name) for name in ("data_parallel_size", "tensor_parallel_size")}
        return " with ".join(f"{flag(name)} {size}" for name, size in sizes.items() if size > 1)

    @property
    def uses_ray(self) -> bool:
        return self.worker_use_ray or self.distributed_executor_backend == "ray"

    @property
    def bits(self) -> int | None:
        """The width that the weights are quantized to as they load, if any."""
        return {"int8": 8, "int4": 4}.get(self.quantization or "")

    @property
    def depth(self) -> int:
        """The most steps in flight."""
        return 1 if self.disable_async_output_proc else self.num_scheduler_steps

    @property
    def num_slots(self) -> int:
        """The most residents. It is capped by a step's tokens, so that each can have a token in every step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def num_slots_in_all(self) -> int:
        """Of every replica together."""
        return self.num_slots * self.data_parallel_size
