"""From a pooling request to its array: which prompts a model takes, and what is done with their vectors."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from creche.engine.errors import CrecheError, InvalidRequestError
from creche.engine.pooler import Pooler
from creche.engine.requests.life import Life
from creche.engine.requests.pooling import Pooled, Pooling, Vectors, cosine
from creche.engine.requests.results import Usage
from creche.engine.requests.transcript import VectorTranscript
from creche.engine.text.prompts import Pair, Side, is_many, listed, split_prompts
from creche.nursery import Pace, Sliced

Use = Literal["embed", "classify", "score", "pool"]
Run = Callable[[Sequence[object], Pooling], Awaitable[Life]]  # runs a request to its end


def pooler_for(use: Use, pooler: Pooler | None) -> Pooler:
    """Raises if the model cannot be used in this way."""
    if pooler is None:
        raise InvalidRequestError(
            f"this model is served to generate, and cannot {use}: serve an embedding model or a reranker, "
            "or start with --runner pooling",
            "model",
        )
    if use == "score" and pooler.task == "classify" and pooler.width != 1:
        raise InvalidRequestError(f"this model has {pooler.width} labels, and a score needs one", "model")
    if use in ("embed", "classify") and use != pooler.task:
        raise InvalidRequestError(f"this model is served to {pooler.task}, and cannot {use}", "model")
    return pooler


async def of_texts(texts: Any, pool: Callable[[Any], Awaitable[Pooled]]) -> Vectors:
    """A vector for each text, or just the vector of one bare text."""
    texts = listed(texts)
    if any(isinstance(text, Pair) for text in split_prompts(texts)):
        raise InvalidRequestError("a pair has a score and no vector: call score or pool", "input")
    found = (await pool(texts)).vectors
    return found if is_many(texts) or not len(found) else found[0]


async def pool(given: Any, pooling: Pooling, pooler: Pooler | None, run: Run) -> Pooled:
    pooler = pooler_for("pool", pooler)
    if not isinstance(pooling, Pooling):
        raise InvalidRequestError("pooling must be a creche.Pooling", "pooling")
    pooling.check(pooler)
    if isinstance(given := listed(given), list | tuple) and not given:
        return Pooled(np.empty((0, pooling.dimensions or pooler.width), np.float32), Usage(0, 0, 0))
    prompts = split_prompts(given)
    if pooler.task == "embed" and any(isinstance(prompt, Pair) for prompt in prompts):
        return await _by_cosine(prompts, pooling, pooler, run)
    return await Pace().run(_gather(await run(prompts, pooling), pooling, pooler))


def _gather(life: Life, pooling: Pooling, pooler: Pooler) -> Sliced[Pooled]:
    vectors = np.empty((len(life.transcripts), pooling.dimensions or pooler.width), np.float32)
    for index, transcript in enumerate(life.transcripts):
        assert isinstance(transcript, VectorTranscript)
        vectors[index] = pooling.finish(transcript.vector, pooler)
        yield
    return Pooled(
        vectors, Usage(life.request.num_prompt_tokens, 0, life.num_cached_tokens), life.system_fingerprint
    )


async def _by_cosine(pairs: Sequence[Pair], pooling: Pooling, pooler: Pooler, run: Run) -> Pooled:
    """An embedding model scores a pair by the cosine of its texts' embeddings."""
    if not all(isinstance(pair, Pair) for pair in pairs):
        raise InvalidRequestError("either every prompt is a pair, or none is", "input")
    # The documents go first, so that an error's index is theirs. A query that they share is embedded once.
    is_shared = all(pair.query == pairs[0].query for pair in pairs)
    sides = [Side(pair.document, pooling.max_tokens_per_doc) for pair in pairs]
    sides += [Side(pair.query, pooling.max_tokens_per_query) for pair in (pairs[:1] if is_shared else pairs)]

    def scores(embedded: Pooled) -> Sliced[Pooled]:
        documents, queries = embedded.vectors[: len(pairs)], embedded.vectors[len(pairs) :]
        found = np.empty((len(pairs), 1), np.float32)
        for index, document in enumerate(documents):
            found[index] = cosine(queries[0 if is_shared else index], document)
            yield
        return attrs.evolve(embedded, vectors=found)

    try:
        life = await run(sides, pooling)
    except CrecheError as error:
        if error.index is not None and error.index >= len(pairs):
            error.index = None if is_shared else error.index - len(pairs)
            name = "the query" if is_shared else f"query {error.index}"
            error.args = (f"{name}: {str(error).partition(': ')[2]}",)
        raise
    pace = Pace()
    return await pace.run(scores(await pace.run(_gather(life, pooling, pooler))))
