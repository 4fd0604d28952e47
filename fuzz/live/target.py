"""A live OpenAI-compatible server, seen from outside."""

import socket
import ssl
import struct
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import attrs
import httpx
import trio
from prometheus_client.parser import text_string_to_metric_families

from creche.bench.client import find_model
from creche.bench.report import open_http
from creche.fuzz.bare_request import BareRequest

GAUGES = ("num_requests_running", "num_requests_waiting", "num_requests_swapped", "kv_cache_usage_perc")


@attrs.frozen
class Target:
    http: httpx.AsyncClient
    model: str

    async def post(
        self,
        exchange: BareRequest,
        route: str,
        body: dict[str, Any] | bytes,
        *,
        reset: bool = False,
        stall_s: float = 0,
        unfinished: bool = False,
        caller: Mapping[str, str] | None = None,
    ) -> None:
        """Post on a new connection. However this call ends, that is closed, with a TCP reset if `reset`.

        `caller` has headers that say whose request it is.
        """
        url = self.http.base_url
        tcp = await trio.open_tcp_stream(url.host, url.port or (443 if url.scheme == "https" else 80))
        try:
            if reset:
                tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            stream: trio.abc.Stream = tcp
            if url.scheme == "https":
                context = ssl.create_default_context()
                stream = trio.SSLStream(tcp, context, server_hostname=url.host, https_compatible=True)
            headers = {"Host": url.netloc.decode()}
            if key := self.http.headers.get("Authorization"):
                headers["Authorization"] = key
            payload = body if isinstance(body, bytes) else {"model": self.model} | body
            await exchange.post(
                stream,
                url.path.rstrip("/") + route,
                payload,
                headers={**headers, **(caller or {})},
                stall_s=stall_s,
                unfinished=unfinished,
            )
        finally:
            tcp.socket.close()

    async def status(self) -> Any:
        """creche's `/status`, which other servers lack."""
        return (await self.http.get("/status")).json()

    async def gauges(self, names: Sequence[str] = GAUGES) -> dict[str, float]:
        """Read the named metrics, leaving out any that the server lacks. By default, vLLM's gauges of load."""
        response = await self.http.get("/metrics")
        found: dict[str, float] = {}
        for family in text_string_to_metric_families(response.text if response.status_code == 200 else ""):
            if family.name.removeprefix("vllm:") in names:
                found[family.name] = sum(s.value for s in family.samples if not s.name.endswith("_created"))
        return found


@asynccontextmanager
async def open_target(url: str, model: str | None, api_key: str | None) -> AsyncIterator[Target]:
    async with open_http(url, api_key) as http:
        yield Target(http, model or await find_model(http))
