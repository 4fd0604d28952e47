"""Prometheus metrics, under vLLM's names. Counters follow events; gauges are read off the engine's status."""

from collections.abc import Iterable

import trio
from prometheus_client import Gauge, ProcessCollector, generate_latest

import creche
from creche import events
from creche.http.metrics.adapters import AdapterMetrics
from creche.http.metrics.families import Families
from creche.http.metrics.histograms import Histograms
from creche.http.metrics.replica import ReplicaMetrics
from creche.http.metrics.tenants import TenantMetrics
from creche.http.metrics.tokens import TokenMetrics
from creche.http.transport.budget import Budget


class Metrics:
    """What belongs to the whole server carries the label of replica 0."""

    def __init__(self, model_name: str, budget: Budget, tenants: Iterable[str] = ()) -> None:
        def gauge(name: str, help: str) -> Gauge:
            return families.metric(Gauge, 0, name, help)

        self._families = families = Families(model_name)
        ProcessCollector(registry=families.registry)
        self._tasks = gauge("creche:tasks", "Live trio tasks, connections included.")
        gauge("creche:max_buffered_bytes", "The memory for bodies and replies.").set(budget.total_bytes)
        gauge("creche:buffered_bytes", "What requests hold of it.").set_function(lambda: budget.used_bytes)
        self.tenants = TenantMetrics(families, model_name, tenants)
        self._tokens = TokenMetrics()
        self._replicas: list[ReplicaMetrics] = []
        self._adapters: AdapterMetrics | None = None
        self._histograms: list[Histograms] = []
        self._add_replica(0)
        families.registry.register(self._tokens)

    def describe(self, engine: creche.Engine) -> None:
        """Add the metrics whose number and shape depend on the engine."""
        if engine.options.enable_lora:
            self._adapters = AdapterMetrics(self._families.registry, engine.options.max_loras)
        for replica in engine.status().replicas:
            if replica.number:
                self._add_replica(replica.number)
            self._histograms.append(Histograms(self._families, replica.number, engine.max_model_len))
            self._families.metric(
                Gauge,
                replica.number,
                "vllm:cache_config_info",
                "The pool.",
                block_size=engine.options.block_size,
                num_gpu_blocks=replica.blocks.total,
                enable_prefix_caching=engine.options.enable_prefix_caching,
            ).set(1)

    def observe(self, event: events.Event) -> None:
        match event:
            case events.Generated():
                self._tokens.count(event)
                if not event.finish_reason:
                    return
            case events.Finished():
                self._histograms[event.replica].count(event)
            case events.Ended():
                self.tenants.count(event)
            case events.Arrived() | events.SuspectLeft():
                return
        self._replicas[event.replica].observe(event)

    def render(self, status: creche.Status | None) -> bytes:
        """There is no status while the model loads, and its gauges are then zero."""
        if status is not None:
            for replica in self._replicas:
                replica.read(status)
            if self._adapters:
                self._adapters.read(status)
        self._tasks.set(trio.lowlevel.current_statistics().tasks_living)
        return generate_latest(self._families.registry)

    def _add_replica(self, number: int) -> None:
        self._replicas.append(ReplicaMetrics(self._families, number))
        self._tokens.add_replica(self._families.labels(number))
