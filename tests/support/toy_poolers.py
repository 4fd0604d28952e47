"""Pooling models for the simulated device, and the vectors that they must give."""

import numpy as np

from creche.engine.pooler import Pooler
from creche.fuzz.simulator import model

ENCODER = Pooler(task="embed", method="mean", width=8, bidirectional=True, activation="normalize")
DECODER = Pooler(task="embed", method="last", width=8, activation="normalize")
RERANKER = Pooler(
    task="classify", method="cls", width=1, bidirectional=True, has_token_types=True, activation="sigmoid"
)
CLASSIFIER = Pooler(
    task="classify", method="last", width=3, activation="softmax", labels=("red", "green", "blue")
)


def raw(prompt, width=8, second_segment=None):
    token_ids = prompt.encode() if isinstance(prompt, str) else prompt
    return model.vector_of(model.entries_of(token_ids), second_segment, width)


def unit(prompt, dimensions=8):
    vector = raw(prompt)[:dimensions]
    return vector / np.linalg.norm(vector)


def logit(query, document):
    return raw([*query.encode(), model.EOS, *document.encode()], 1, len(query) + 1)[0]
