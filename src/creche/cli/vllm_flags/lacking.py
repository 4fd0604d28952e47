"""vLLM's flags, and values of our own flags, that ask for a feature which creche does not have."""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from creche.cli.findings import Findings
from creche.cli.values import BOOLEANS, Given, json_object

# Each feature, and the flags that ask for it. After `=` come the values that ask for nothing, with `|` between
# them. A flag for which that is `false` is a switch.
FEATURES = {
    "adapters with biases, or on embeddings or experts": "enable-lora-bias=false "
    "enable-lora-embedding-modules=false enable-mixed-moe-lora-format=false enable-moe-shared-loras=false",
    "applying only a part of each adapter": "lora-target-modules",
    "a type for adapters alone; see --dtype": "lora-dtype=auto",
    "adapters that scale the rope": "long-lora-scaling-factors",
    "QLoRA on bitsandbytes; see --lora-modules": "qlora-adapter-name-or-path",
    "prompt adapters": "enable-prompt-adapter=false prompt-adapters",
    "pipeline parallelism": "pipeline-parallel-size=1",
    "replicas that are started one by one; use --data-parallel-size alone, or with Ray": ""
    "data-parallel-external-lb=false data-parallel-hybrid-lb=false "
    "data-parallel-multi-port-external-lb=false data-parallel-rank "
    "data-parallel-size-local data-parallel-start-rank=0 enable-fault-tolerance=false "
    "fault-tolerance-config headless=false",
    "expert parallelism": "enable-elastic-ep=false enable-expert-parallel=false",
    "context parallelism": "decode-context-parallel-size=1 prefill-context-parallel-size=1",
    "serving from several machines without Ray; see --distributed-executor-backend": "nnodes=1 node-rank=0",
    "a server apart from its engine": "api-server-count=1 engine-use-ray=false",
    "choosing GPUs by a flag; set CUDA_VISIBLE_DEVICES": "device-ids",
    "binding workers to given cores; start creche under numactl": "numa-bind-cpus numa-bind-nodes",
    "KV transfer": "kv-transfer-config",
    "publishing cache events": "ec-events-config kv-events-config",
    "routes that serve one stage of a request": "enable-prompt-token-ids=false enable-scale-out=false "
    "tokens-only=false",
    "sending or sharing weights; see /update_weights": "model-share-config weight-transfer-config",
    "sleep mode": "checkpoint-prepare-on-startup=false enable-sleep-mode=false",
    "offloading": "cpu-offload-gb=0 kv-offloading-size=0 offload-group-size=0",
    "a type for attention alone; see --dtype and --kv-cache-dtype": "override-attention-dtype",
    "the KV's scales in a file of their own; save them in the checkpoint": "quantization-param-path",
    "sizing the pool in bytes; see --num-gpu-blocks-override": "kv-cache-memory-bytes",
    "quantization settings for each layer; see --quantization": "quantization-config",
    "images, audio or video": "default-mm-loras ec-transfer-config enable-mm-embeds=false "
    "enable-tower-connector-lora=false mm-encoder-only=false "
    "mm-tensor-refs-config omni=false trust-request-mm-kwargs=false",
    "diffusion models": "diffusion-config",
    "other tokenizers than Hugging Face's": "tokenizer-mode=auto|hf",
    "other configs than the model's config.json; see --hf-overrides": "config-format=auto|hf hf-config-path",
    "a revision apart from the model's; see --revision": "code-revision tokenizer-revision",
    "other loaders of weights": "model-loader-extra-config",
    "serving without a tokenizer": "skip-tokenizer-init=false",
    "prompts given as embeddings": "enable-prompt-embeds=false",
    "turning a model's sliding window off": "disable-sliding-window=false",
    "attention that is not causal": "attention-config",
    "settings for other platforms": "additional-config override-neuron-config",
    "plug-ins": "io-processor-plugin model-class-overrides reasoning-parser-plugin scheduler-cls "
    "tool-parser-plugin worker-cls=auto worker-extension-cls",
    "custom logits processors": "logits-processor-pattern logits-processors",
    "banning tokens for every request; send logit_bias": "masked-token-ids",
    "watermarking": "watermark-config",
    "reporting or replaying a model's inner choices": "aux-output-config enable-return-routed-experts=false "
    "enable-trace-replay=false return-sampling-mask=false",
    "grammars that apply to reasoning, or other settings of grammars": "structured-outputs-config",
    "reasoning tags of your own": "reasoning-config",
    "renaming levels of reasoning effort": "reasoning-effort-map",
    "giving a template its content as parts": "chat-template-content-format=auto|string",
    "chat templates in requests; see --chat-template": "trust-request-chat-template=false",
    "answering in another role": "response-role=assistant",
    "hiding tools from the model when tool_choice is none": "exclude-tools-when-tool-choice-none=false",
    "a level of strictness for all tools": "tool-strict-level",
    "tools that the server runs": "tool-server",
    "token ids for tokens in every reply; send return_tokens_as_token_ids": "return-tokens-as-token-ids=false",
    "usage in every stream; send stream_options.include_usage": "enable-force-include-usage=false",
    "timings in replies": "enable-per-request-metrics=false",
    "a system_fingerprint that is chosen or left out": "fingerprint-mode=full|hash",
    "choosing how often a quiet stream gets a keep-alive": "sse-keep-alive-interval=0",
    "the /tokenizer_info route": "enable-tokenizer-info-endpoint=false",
    "a limit on queued tokens; see --max-num-queued-reqs": "max-num-queued-tokens",
    "a limit for /tokenize alone; see --max-body-bytes": "max-tokenize-tokens",
    "other limits on a request's head": "h11-max-header-count=256 h11-max-incomplete-event-size=4194304",
    "gRPC": "grpc=false grpc-port",
    "listening on a Unix socket": "uds",
    "TLS client certificates": "ssl-ca-certs ssl-cert-reqs=0",
    "a choice of TLS ciphers": "ssl-ciphers",
    "reloading TLS certificates": "enable-ssl-refresh=false",
    "other CORS rules than --allowed-origins": 'allow-credentials=false allowed-headers=*|["*"] '
    'allowed-methods=*|["*"]',
    "ASGI middleware": "middleware",
    "logging answers": "enable-log-outputs=false",
    "profiling": "profiler-config ray-workers-use-nsight=false",
}
UNSET = ("", "none", "null", "{}", "[]")  # these ask for nothing, whatever the flag

# Our own flags: the values that only vLLM takes, by what they ask for.
VALUES = {
    "--quantization": {
        "that quantization; creche reads FP8, MXFP4, AWQ, GPTQ and W4A16, and makes fp8, int8 and int4": (
            "aqlm auto-round bitblas bitsandbytes deepseek_v4_fp8 deepspeedfp experts_int8 fbgemm_fp8 "
            "gguf gptq_bitblas gptq_marlin_24 hqq "
            "humming inc inkling2 int8_per_channel_weight_only ipex lut_b_moe modelopt modelopt_fp4 "
            "modelopt_int8 modelopt_mixed modelopt_mxfp8 mxfp4_hadamard32 mxfp8 nvfp4_per_token "
            "nvfp4_weight_only online ptpc_fp8 qqq quark squeezellm torchao w4afp8"
        )
    },
    "--load-format": {
        "other weights than Hugging Face's safetensors": "bitsandbytes gguf ipc_cache mistral model_share "
        "modelexpress npcache pt runai_streamer_sharded sharded_state tensorizer"
    },
    "--kv-cache-dtype": {
        "a KV type other than 16-bit floats, fp8 and fp8_e5m2": "fp8_ds_mla fp8_inc fp8_per_token_head "
        "int4_per_token_head int8_per_token_head nvfp4 nvfp4_4over6 nvfp4_ds_mla turboquant_3bit_nc "
        "turboquant_4bit_nc turboquant_k3v4_nc turboquant_k8v4 ultraquant_4bit"
    },
    "--logprobs-mode": {
        "logprobs taken after penalties, temperature, top_k and top_p": "processed_logits processed_logprobs"
    },
    "--distributed-executor-backend": {"ranks that another program starts": "external_launcher"},
    "--device": {"other devices than CPUs and NVIDIA GPUs": "hpu neuron openvino tpu xpu"},
    "--model-impl": {"TerraTorch's models": "terratorch"},
}


@attrs.frozen
class Keys:
    """How a flag whose value is a JSON object is judged: by each of its keys."""

    idle: str | None = None  # those that make no difference; None stands for all that `harmless` leaves out
    harmless: Mapping[str, object] = attrs.Factory(dict)  # the one value of each key that asks for nothing

    def asking(self, fields: Mapping[str, Any]) -> list[str]:
        return [key for key, value in fields.items() if value not in (None, "") and self._asks(key, value)]

    def _asks(self, key: str, value: object) -> bool:
        if key in self.harmless:
            return value != self.harmless[key]
        return self.idle is not None and key not in self.idle.split()


KEYS = {
    "--structured-outputs-config": Keys(
        "backend disable_additional_properties disable_any_whitespace disable_fallback",
        {"enable_in_reasoning": False},
    ),
    "--reasoning-config": Keys("", {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}),
    "--attention-config": Keys(harmless={"use_non_causal": False}),
    "--kv-events-config": Keys(harmless={"enable_kv_cache_events": False, "publisher": "null"}),
    "--model-loader-extra-config": Keys(
        "concurrency distributed enable_multithread_load memory_limit num_threads"
    ),
}


@attrs.frozen
class Lack:
    feature: str
    harmless: tuple[str, ...]


FLAGS = {
    f"--{name}": Lack(feature, tuple(harmless.split("|")) if harmless else ())
    for feature, flags in FEATURES.items()
    for name, _, harmless in (entry.partition("=") for entry in flags.split())
}
SWITCHES = {name for name, lack in FLAGS.items() if lack.harmless == ("false",)}


def judge(name: str, given: Given, findings: Findings) -> None:
    """Refuse one of `FLAGS`, or notice that it asks for nothing. Its value may be secret, so is not shown."""
    text = " ".join(given[name])
    if name in SWITCHES:
        asking = [name] if BOOLEANS.get(text.lower(), True) else []
    elif not given[name]:
        asking = [name]
    elif _plain(text) in (*UNSET, *FLAGS[name].harmless, *_implied(name, given)):
        asking = []
    elif name in KEYS:
        try:
            asking = [f"{name}.{key}" for key in KEYS[name].asking(json_object(text))]
        except ValueError as error:
            findings.mistake(f"{name} {error}")
            return
    else:
        asking = [name]
    for asker in asking:
        findings.lack(asker, FLAGS[name].feature)
    if not asking:
        findings.no_effect(name, "its value asks for nothing more than creche does")


def feature_of_value(name: str, values: list[str]) -> str | None:
    """The feature that a flag of our own asks for with this value, if creche lacks it."""
    features = VALUES.get(name, {})
    return next((feature for feature in features if " ".join(values) in features[feature].split()), None)


def _plain(text: str) -> str:
    """A value in the tables' spelling, so that `0.0` is `0` and `[ "*" ]` is `["*"]`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text.lower()
    return f"{value:g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))


def _implied(name: str, given: Given) -> list[str]:
    """The values of a flag that only repeat what another flag has said."""
    if name == "--lora-dtype":
        dtype = " ".join(given.get("--dtype", ())).replace("half", "float16")
        return [dtype] if dtype in ("float16", "bfloat16") else []
    if name == "--data-parallel-size-local":
        return [_plain(size) for size in given.get("--data-parallel-size", ["1"])]
    if name == "--tokenizer-revision" and "--tokenizer" in given:
        return ["main"]  # --revision is the model's alone
    if name in ("--tokenizer-revision", "--code-revision"):
        return [_plain(revision) for revision in given.get("--revision", ["main"])]
    return []
