"""A pooling model's tokens, against those that transformers makes with the same limit."""

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from creche import Pair, Pooling
from creche.engine.door.door import Door
from creche.engine.door.framing import read_for_pooling
from creche.engine.models.config import GenerationConfig
from creche.engine.text.tokenizer import HubTokenizer
from support.toy_poolers import RERANKER

pytestmark = pytest.mark.model

LONG = "Unbelievably, the quick brown fox jumps over the lazy dog. "
TEXTS = ["Où?", LONG, "a" + " \n" * 3000 + "b", LONG * 2 + "end", LONG * 500]


@pytest.mark.parametrize("model", ["cross-encoder/ms-marco-MiniLM-L6-v2", "FacebookAI/roberta-base"])
def test_texts_and_pairs_are_framed_and_cut_as_in_training(model):
    folder = snapshot_download(model, allow_patterns=["config.json", "tokenizer*", "vocab*", "merges.txt"])
    door = Door(HubTokenizer(folder), GenerationConfig(), 60_000, max_model_len=24, pooler=RERANKER)
    for side in ("left", "right"):
        theirs = AutoTokenizer.from_pretrained(folder, truncation_side=side)
        pooling = Pooling(truncate_prompt_tokens=-1, truncation_side=side)
        for text in TEXTS:
            token_ids, _ = read_for_pooling(text, pooling, door)
            assert list(token_ids) == theirs(text, truncation=True, max_length=24).input_ids
        for pair in [(LONG, text) for text in TEXTS] + [(text, "Où?") for text in TEXTS]:
            token_ids, readout = read_for_pooling(Pair(*pair), pooling, door)
            expected = theirs(*pair, truncation=True, max_length=24)
            assert list(token_ids) == expected.input_ids
            if "token_type_ids" in expected:
                assert readout.second_segment == expected.token_type_ids.index(1)
