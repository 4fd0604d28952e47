"""POST /v1/embeddings, /v1/rerank, /v1/score and /classify."""

import time
import uuid
from array import array
from typing import Any, Literal, TypeVar

from quart import Response, g, request
from quart_trio import QuartTrio

import creche
from creche import InvalidRequestError
from creche.http.apis.handling import read_body, traced
from creche.http.apis.openapi import takes
from creche.http.apis.pooling.bodies import (
    EmbeddingBody,
    InputBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
    check_fields,
)
from creche.http.exchange import current_exchange
from creche.http.service import Service
from creche.http.transport.encoding import sliced_response, slices

AnyBody = TypeVar("AnyBody", bound=PoolingBody)

# What a request holds until its reply has been written.
TOKEN_BYTES = 24
PROMPT_BYTES = 4096
NUMBER_BYTES = 12  # for each number of a vector: the worker's, the finished one and the reply's


def add_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/v1/embeddings")
    @takes(EmbeddingBody)
    async def embeddings() -> Response:
        """An embedding for each text or list of token ids."""
        body, pooled = await _pool(service, EmbeddingBody, "embed", id_prefix="embd")
        # The encoder writes bytes in base64, and an array as a list.
        packed = (vector.astype("<f4").tobytes() for vector in pooled.vectors)
        values = packed if body.encoding_format == "base64" else (array("f", data) for data in packed)
        return await _listing(pooled, [{"object": "embedding", "embedding": value} for value in values])

    @app.post("/classify")
    @takes(InputBody)
    async def classify() -> Response:
        """The probability of each label, for each text."""
        _, pooled = await _pool(service, InputBody, "classify", id_prefix="classify")
        pooler = (await service.loaded_engine()).pooler
        labels = dict(enumerate(pooler.labels if pooler else ()))
        data = [
            {
                "label": labels.get(int(probs.argmax())),
                "probs": array("f", probs.tobytes()),
                "num_classes": len(probs),
            }
            for probs in pooled.vectors
        ]
        return await _listing(pooled, data)

    @app.post("/score")
    @app.post("/v1/score")
    @takes(ScoreBody)
    async def score() -> Response:
        """A score for each pair of a query and a document."""
        _, pooled = await _pool(service, ScoreBody, "score", id_prefix="score")
        scores = pooled.vectors[:, 0].tolist()
        return await _listing(pooled, [{"object": "score", "score": score} for score in scores])

    @app.post("/rerank")
    @app.post("/v2/rerank")
    @app.post("/v1/rerank")
    @takes(RerankBody)
    async def rerank() -> Response:
        """The documents, with the best for the query first."""
        body, pooled = await _pool(service, RerankBody, "score", id_prefix="rerank")
        scores, texts = pooled.vectors[:, 0].tolist(), body.texts
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in best
        ]
        return await _reply(pooled, results=results)


async def _pool(
    service: Service, kind: type[AnyBody], use: Literal["embed", "classify", "score"], id_prefix: str
) -> tuple[AnyBody, creche.Pooled]:
    exchange, body = current_exchange(), await read_body(service, kind, check_fields)
    g.request_id = body.request_id or request.headers.get("X-Request-Id") or f"{id_prefix}-{uuid.uuid4().hex}"
    tenant, engine = service.tenants.of(request.headers, g.client_key), await service.loaded_engine()
    pooler = engine.pooler_for(use)
    async with exchange.pace:
        prompts, param = body.prompts()
    if not prompts:
        raise InvalidRequestError(f"{param} must not be empty", param)
    with traced(service, tenant, {}), service.submitting(len(prompts), tenant, param):
        # A query is in the body once, and in the prompt of each of its documents.
        num_copies = len(prompts) if use == "score" else 1
        num_tokens = min(num_copies * exchange.upload.num_received, len(prompts) * engine.max_model_len)
        exchange.lease.take(
            TOKEN_BYTES * num_tokens + len(prompts) * (PROMPT_BYTES + NUMBER_BYTES * pooler.width)
        )
        return body, await engine.pool(
            prompts,
            body.pooling(),
            priority=body.priority,
            timeout=body.timeout,
            request_id=g.request_id,
            cache_salt=body.cache_salt,
            tenant=tenant,
            adapter=g.adapter,
        )


async def _listing(pooled: creche.Pooled, items: list[dict[str, Any]]) -> Response:
    data = [{"index": index, **item} for index, item in enumerate(items)]
    return await _reply(pooled, object="list", created=int(time.time()), data=data)


async def _reply(pooled: creche.Pooled, **fields: object) -> Response:
    count = pooled.usage.prompt_tokens
    usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
    head = {"id": g.request_id, "model": g.model, "system_fingerprint": pooled.system_fingerprint}
    return await sliced_response(slices({**head, **fields, "usage": usage}))
