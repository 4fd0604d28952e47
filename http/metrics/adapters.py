"""`vllm:lora_requests_info`, by which a gateway sends a request to a server that has its adapter at hand."""

import time

from prometheus_client import CollectorRegistry, Gauge

import creche

LABELS = ("max_lora", "running_lora_adapters", "waiting_lora_adapters")


class AdapterMetrics:
    def __init__(self, registry: CollectorRegistry, max_loras: int) -> None:
        help = "The adapters that requests are using or waiting with. The value is the time of this reading."
        self._info = Gauge("vllm:lora_requests_info", help, LABELS, registry=registry)
        self._max_loras = max_loras

    def read(self, status: creche.Status) -> None:
        def names(*, running: bool) -> str:
            found = {r.adapter for r in status.requests if r.adapter and (r.state == "running") == running}
            return ",".join(sorted(found))

        self._info.clear()
        self._info.labels(self._max_loras, names(running=True), names(running=False)).set(time.time())
