"""What makes two choices the same. Prefix keys, shared prompts and verdicts on poison all derive from it."""

from collections.abc import Sequence
from hashlib import sha256

import attrs
import numpy as np

from creche.engine.tuning import WeightsId


@attrs.frozen
class Input:
    """A prompt, with all else that decides who may share its KV.

    A field added here, and filled in by door/intake.py, becomes part of prefix keys, prompt sharing and
    fingerprints. Its `repr` must be complete, so store the digest of anything large, such as an image.
    """

    token_ids: tuple[int, ...]
    salt: str | None = None  # the request's `cache_salt`
    adapter: str | None = None  # its digest
    weights: WeightsId | None = None  # set only as the request begins, since it may wait through an update

    @property
    def namespace(self) -> bytes:
        """Every field but the tokens."""
        return repr(attrs.astuple(self, recurse=False)[1:]).encode()

    def digest(self, as_array: Sequence[int]) -> bytes:
        """`as_array` holds the same tokens. Converting a long prompt again would hold up the event loop."""
        return sha256(self.namespace + sha256(np.asarray(as_array, np.int32).data).digest()).digest()


@attrs.frozen
class Fingerprint:
    """Identifies a choice by its content, so that a suspect or poison is recognized when it is sent again."""

    of_prompt: bytes = b""  # a digest of its input and its sampling params
    of_answer: bytes = b""  # the same, plus its seed and choice number if it samples at random
    num_prompt_tokens: int = 0

    def up_to(self, position: int) -> bytes:
        """A key that is the same for every choice that has the same tokens before this position."""
        return self.of_prompt if position <= self.num_prompt_tokens else self.of_answer

    @property
    def keys(self) -> tuple[bytes, bytes]:
        return self.of_prompt, self.of_answer
