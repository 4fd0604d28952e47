"""What a caller may ask of a pooling model, and the vector that each prompt then gets."""

import attrs
import numpy as np
from numpy.typing import NDArray

from creche.engine import checks
from creche.engine.pooler import Pooler
from creche.engine.requests.results import Usage
from creche.engine.requests.sampling import TRUNCATION, RequestPart

Vectors = NDArray[np.float32]


@attrs.frozen(kw_only=True)
class Pooling(RequestPart):
    """How to embed, classify or score. A value out of range raises `InvalidRequestError` here."""

    # Keep only an embedding's first so many numbers. It is normalized after that.
    dimensions: int | None = attrs.field(default=None, validator=checks.integer(1))
    # False gives the model's raw numbers, with no normalizing, softmax or sigmoid.
    use_activation: bool = attrs.field(default=True, validator=checks.BOOLEAN)
    # Keep only this many tokens, special ones included. -1 keeps what fits in the context.
    truncate_prompt_tokens: int | None = attrs.field(default=None, validator=TRUNCATION)
    truncation_side: str = attrs.field(default="right", validator=checks.one_of("left", "right"))
    # These two cut each text of a pair by itself.
    max_tokens_per_query: int | None = attrs.field(default=None, validator=checks.integer(1))
    max_tokens_per_doc: int | None = attrs.field(default=None, validator=checks.integer(1))

    def check(self, pooler: Pooler) -> None:
        if (dimensions := self.dimensions) is None:
            return
        if pooler.task != "embed":
            raise self.refusal("dimensions", "is for embeddings, and this model classifies")
        if dimensions > pooler.width:
            raise self.refusal("dimensions", f"must be at most {pooler.width}, not {checks.show(dimensions)}")
        if pooler.dimensions and dimensions not in (*pooler.dimensions, pooler.width):
            raise self.refusal("dimensions", f"must be one of {list(pooler.dimensions)} for this model")

    def finish(self, raw: Vectors, pooler: Pooler) -> Vectors:
        """One prompt's vector, from the worker's. Each is worked on alone, so its bits are its own."""
        values = raw[: self.dimensions].astype(np.float64)
        match pooler.activation if self.use_activation else None:
            case "normalize":
                values = _unit(values)
            case "softmax":
                values = np.exp(values - values.max())
                values /= values.sum()
            case "sigmoid":
                values = np.exp(-np.logaddexp(0, -values))
        return values.astype(np.float32)


@attrs.frozen(eq=False)
class Pooled:
    vectors: Vectors  # [prompts, width]; a pair's has one number, its score
    usage: Usage
    system_fingerprint: str | None = None


def cosine(a: Vectors, b: Vectors) -> float:
    return float((_unit(a.astype(np.float64)) * _unit(b.astype(np.float64))).sum())


def _unit(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values / max(float(np.sqrt(np.square(values).sum())), 1e-12)
