"""vLLM's flags that make no difference here, whatever their values.

A flag that could change answers, topology or security belongs in lacking.py instead.
"""

import attrs


@attrs.frozen
class Group:
    reason: str
    switches: str = ""  # names, without their dashes, of the flags that need no value
    others: str = ""

    @property
    def names(self) -> list[str]:
        return sorted(f"--{name}" for name in f"{self.switches} {self.others}".split())


def _tuning(feature: str, *, switches: str = "", others: str = "") -> Group:
    """Flags that ask for nothing by themselves. The flag that turns their feature on is refused."""
    return Group(f"it only tunes {feature}, which is off", switches, others)


GROUPS = (
    Group(
        "it tunes vLLM's compiler or kernels",
        switches="disable-cascade-attn disable-custom-all-reduce enable-batch-sharded-sampling "
        "enable-cumem-allocator enable-flashinfer-autotune enable-hc-sp kv-sharing-fast-prefill monokernel "
        "use-fp64-gumbel",
        others="attention-backend compilation-config cuda-graph-sizes cudagraph-capture-sizes ir-op-priority "
        "kernel-config linear-backend max-context-len-to-capture max-cudagraph-capture-size "
        "max-seq-len-to-capture moe-backend optimization-level performance-mode sparse-indexer-topk-backend",
    ),
    Group(
        "it tunes vLLM's scheduler or cache",
        switches="async-scheduling disable-hybrid-kv-cache-manager enable-extensible-kv-cache "
        "long-prefill-token-threshold-adaptive multi-step-stream-outputs scheduler-reserve-full-isl "
        "swa-bounded-replay use-v2-block-manager",
        others="async-scheduling-depth cache-aware-admission-threshold cache-aware-admission-window "
        "long-prefill-token-threshold max-long-partial-prefills max-num-partial-prefills max-paddings "
        "num-lookahead-slots prefill-schedule-interval prefix-cache-retention-interval "
        "prefix-caching-hash-algo prefix-match-unit scheduler-delay-factor stream-interval watermark",
    ),
    Group(
        "it tunes how vLLM reads weights",
        switches="allow-deprecated-quantization release-weight-page-cache shuffle-safetensors-files",
        others="ignore-patterns max-parallel-loading-workers pt-load-map-location safetensors-load-strategy "
        "safetensors-prefetch-block-size safetensors-prefetch-num-threads",
    ),
    Group(
        "it tunes vLLM's processes",
        switches="disable-frontend-multiprocessing fail-on-environ-validation numa-bind",
        others="cpu-distributed-timeout-seconds distributed-timeout-seconds renderer-num-workers "
        "tokenizer-pool-extra-config tokenizer-pool-size tokenizer-pool-type watchdog-config",
    ),
    Group(
        "it tunes vLLM's log or metrics",
        switches="aggregate-engine-logging cudagraph-metrics disable-uvicorn-access-log "
        "enable-layerwise-nvtx-tracing enable-log-deltas enable-logging-iteration-details "
        "enable-mfu-metrics jit-monitor-verbose kv-cache-metrics log-error-stack",
        others="custom-histogram-buckets disable-access-log-for-endpoints jit-monitor-mode "
        "kv-cache-metrics-sample log-config-file log-level logging-config max-log-len "
        "show-hidden-metrics-for-version uvicorn-log-level",
    ),
    Group(
        "this is always on",
        switches="enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking "
        "language-model-only",
    ),
    Group("there are no pages of API docs", switches="disable-fastapi-docs enable-offline-docs"),
    Group(
        "grammars always run on llguidance, with fixed whitespace and no invented properties",
        switches="guided-decoding-disable-additional-properties guided-decoding-disable-any-whitespace "
        "guided-decoding-disable-fallback",
        others="guided-decoding-backend",
    ),
    Group(
        "it is about images, audio or video, and creche takes only text",
        switches="disable-chunked-mm-input disable-mm-preprocessor-cache "
        "enable-multimodal-encoder-data-parallel enable-shm-tensor-arena interleave-mm-strings "
        "mm-device-do-normalize mm-encoder-fp8-scale-save-every-wrap skip-mm-profiling",
        others="allowed-local-media-path allowed-media-domains ec-manager-config encoder-cache-size "
        "limit-mm-per-prompt media-io-kwargs mm-encoder-attn-backend mm-encoder-attn-dtype "
        "mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path "
        "mm-encoder-tp-mode mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb "
        "mm-processor-cache-type mm-processor-device mm-processor-kwargs mm-shm-cache-buffer-name "
        "mm-shm-cache-max-object-size-mb mm-tensor-ipc video-pruning-method video-pruning-rate",
    ),
    Group(
        "it tunes recurrent or n-gram layers, and creche runs no model that has them",
        switches="enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint use-replayssm",
        others="engram-config gdn-prefill-backend kda-decode-backend kda-prefill-backend mamba-backend "
        "mamba-block-size mamba-cache-dtype mamba-cache-mode mamba-cache-philox-rounds mamba-prefill-backend "
        "mamba-ssm-cache-dtype mamba-ssu-algorithm replayssm-buffer-len",
    ),
    Group(
        "it tunes an API or a field that creche does not serve",
        switches="cohere-is-reasoning-model",
        others="anthropic-disabled-thinking-effort cohere-format endpoint-plugin-stop-timeout",
    ),
    _tuning("a system_fingerprint that is chosen", others="fingerprint-value"),
    Group(
        "it tunes how vLLM keeps and computes adapters",
        switches="fully-sharded-loras specialize-active-lora",
        others="lora-split-k-reduction max-cpu-loras",
    ),
    Group(
        "it sizes kinds of adapter that creche refuses",
        others="lora-extra-vocab-size max-expert-lora-rank max-lora-cls-labels max-prompt-adapter-token "
        "max-prompt-adapters",
    ),
    Group(
        "creche speculates by default, from n-grams and grammars, and no method changes an answer",
        switches="speculative-disable-mqa-scorer",
        others="num-speculative-tokens spec-method spec-model spec-tokens speculative-config speculative-model "
        "ngram-prompt-lookup-max ngram-prompt-lookup-min per-request-spec-decode-metrics "
        "spec-decoding-acceptance-method speculative-disable-by-batch-size "
        "speculative-draft-tensor-parallel-size speculative-max-model-len speculative-model-quantization",
    ),
    Group(
        "it tunes how vLLM's replicas keep in step, and creche's do not need to",
        switches="disable-nccl-for-dp-synchronization enable-dbo enable-prefill-hold",
        others="data-parallel-address data-parallel-coordinator-startup-timeout-seconds "
        "data-parallel-rpc-port data-parallel-supervisor-port dbo-decode-token-threshold "
        "dbo-prefill-token-threshold dbo-schedule dp-supervisor-probe-failure-threshold "
        "dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s dp-sync-interval "
        "headless-client-handshake-address prefill-hold-max-wait prefill-hold-ttft-weight ubatch-size",
    ),
    _tuning(
        "expert parallelism",
        switches="enable-ep-weight-filter enable-eplb eplb-log-balancedness",
        others="all2all-backend all2all-timeout-seconds elastic-ep-max-dp-size eplb-config eplb-step-interval "
        "eplb-window-size expert-placement-strategy num-redundant-experts",
    ),
    _tuning(
        "context parallelism",
        switches="dcp-q-replicate",
        others="cp-kv-cache-interleave-size dcp-comm-backend dcp-kv-cache-interleave-size",
    ),
    _tuning("pipeline parallelism", others="pp-microbatch-min-tokens"),
    _tuning("serving from several machines without Ray", others="master-addr master-port"),
    Group(
        "the KV's scales are the checkpoint's or 1, since scales from traffic would make answers depend on it",
        switches="calculate-kv-scales",
    ),
    _tuning("KV transfer", others="max-async-kv-loads-per-step max-num-inflight-kv-loads"),
    _tuning(
        "offloading",
        others="cpu-offload-params kv-offloading-backend offload-backend offload-num-in-group offload-params "
        "offload-prefetch-step",
    ),
    _tuning("late interaction", switches="enable-flash-late-interaction"),
    _tuning(
        "sleep mode",
        switches="enable-nccl-comm-suspend sleep-mode-offload-cudagraph",
        others="sleep-mode-backend sleep-preserve-parameter-names",
    ),
    Group("it adds timings of vLLM's workers to traces", others="collect-detailed-traces"),
)
REASONS = {name: group.reason for group in GROUPS for name in group.names}
SWITCHES = {f"--{name}" for group in GROUPS for name in group.switches.split()}
