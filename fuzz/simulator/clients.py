"""A scenario's clients, through the Python API or over HTTP, and the record of what each received."""

import json
from typing import Any

import attrs
import trio

import creche
from creche.engine.requests.request import TermKeywords
from creche.fuzz.bare_request import BareRequest
from creche.fuzz.dialects import COMPLETIONS, MESSAGES, ask, code_of, parts_of
from creche.fuzz.simulator.device import TICK_S
from creche.fuzz.simulator.scenario import EMBEDDINGS, Client
from creche.http.errors import api_error
from creche.http.tenants import HEADER

PLENTY = 32_000  # tokens


@attrs.define
class Received:
    ending: str = "hung up"  # or finished, cut off, or the code of an error
    sent: float = 0.0
    at: float = 0.0  # when it ended
    deltas: list[creche.Delta] = attrs.Factory(list)
    vectors: list[list[float]] = attrs.Factory(list)
    fingerprint: str | None = None


async def call_api(client: Client, engine: creche.Engine, received: Received) -> None:
    terms = TermKeywords(
        priority=client.priority,
        timeout=client.timeout and client.timeout * TICK_S,
        request_id=client.name,
        cache_salt=client.cache_salt,
        tenant=client.tenant,
        adapter=client.adapter,
    )
    clamped = (
        attrs.evolve(client.sampling, max_tokens=PLENTY, clamp_max_tokens=True) if client.overasks else None
    )
    try:
        if client.route == EMBEDDINGS:
            received.vectors = (await engine.embed(client.inputs, **terms)).tolist()
        else:
            async with engine.stream(client.prompt, clamped or client.sampling, **terms) as stream:
                if client.stall:
                    await trio.sleep(client.stall * TICK_S)
                async for delta in stream:
                    received.deltas.append(delta)
                    received.fingerprint = stream.system_fingerprint
        received.ending = "finished"
    except creche.CrecheError as error:
        received.ending = api_error(error).code or "refused"


async def call_http(client: Client, stream: trio.abc.Stream, received: Received) -> None:
    body: dict[str, Any] = {"input": client.inputs} if client.route == EMBEDDINGS else _generating(client)
    body |= {"priority": client.priority, "request_id": client.name, "cache_salt": client.cache_salt}
    body |= {"model": client.adapter} if client.adapter else {}
    body["timeout"] = client.timeout and client.timeout * TICK_S
    exchange = BareRequest()
    try:
        headers = {HEADER: client.tenant.name}
        await exchange.post(stream, client.route, body, headers=headers, stall_s=client.stall * TICK_S)
        if error := exchange.error:
            received.ending = code_of(error) or "refused"
        else:
            received.ending = "finished" if exchange.complete else "cut off"
    finally:
        received.fingerprint = next((reply.get("system_fingerprint") for reply in exchange.payloads), None)
        if client.route == EMBEDDINGS:
            received.vectors = [
                item["embedding"] for reply in exchange.payloads for item in reply.get("data", ())
            ]
        else:
            received.deltas = [
                creche.Delta(part.choice, part.text, token_ids=(), finish_reason=part.finish_reason)
                for part in parts_of(exchange.payloads)
            ]
        await trio.aclose_forcefully(stream)


def _generating(client: Client) -> dict[str, Any]:
    sampling = client.sampling
    max_tokens = PLENTY if client.overasks and client.route == MESSAGES else sampling.max_tokens
    body = ask(client.route, bytes(client.prompt).decode("latin-1"), max_tokens)
    if client.route == COMPLETIONS:
        body["prompt"] = client.prompt
    body |= {name: getattr(sampling, name) for name in ("temperature", "seed", "n", "stop", "ignore_eos")}
    body["stream"] = client.streams
    body |= {
        name: getattr(sampling, name)
        for name in ("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words")
    }
    body["logit_bias"] = dict(sampling.logit_bias)
    if (shape := sampling.structured) is not None:
        value = json.loads(shape.source) if shape.kind == "choice" else shape.source
        body["structured_outputs"] = {shape.kind.removesuffix("_schema"): value}
    return body
