import random
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import creche
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.text.stream import TextStream, prepare_stops
from creche.engine.text.tokenizer import HubTokenizer
from support import MODEL


def stream_text(pieces, stops=(), **kwargs):
    stream, text = TextStream(prepare_stops(stops), **kwargs), ""
    for index, piece in enumerate(pieces):
        if not stream.stopped:
            text += stream.push(piece, final=index == len(pieces) - 1)
    return text


@given(
    st.text("abé", max_size=20),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
    st.booleans(),
    st.data(),
)
def test_any_split_gives_the_text_up_to_the_first_stop(text, stops, include, data):
    expected = text
    for end in range(len(text), 0, -1):
        if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(ending)]
    encoded = text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(encoded)))))
    pieces = [encoded[a:b] for a, b in zip([0, *cuts], [*cuts, len(encoded)], strict=True)]
    assert stream_text(pieces, stops, include_stop=include) == expected


def test_only_what_may_become_a_stop_or_a_character_is_held_back():
    stream = TextStream(prepare_stops([" cat dog"]))
    assert [stream.push(piece) for piece in (b"a cat", b" cat", b"s \xea\x99", b"\xae")] == [
        "a",
        " cat",
        " cats",
        " ꙮ",
    ]


@pytest.mark.model
def test_a_byte_level_tokenizer_streams_what_it_decodes_whole():
    folder = find_checkpoint(MODEL, creche.Options()).folder
    ours, theirs, rng = HubTokenizer(folder), AutoTokenizer.from_pretrained(folder), random.Random(0)
    for vocabulary in [range(49152)] * 50 + [range(300)] * 200:  # the low ids are single bytes
        token_ids = rng.choices(vocabulary, k=30)
        assert stream_text([ours.token_bytes(t) for t in token_ids]) == theirs.decode(token_ids)
    messages = [{"role": "user", "content": "Hi ꙮ 123"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(ours.render(creche.Chat(messages)), add_special_tokens=False) == expected


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_joins_its_bytes(tmp_path):
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = models.BPE(
        {piece: index for index, piece in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    ours = HubTokenizer(tmp_path)
    token_ids = ours.encode("ab  aꙮ b", add_special_tokens=False)
    assert stream_text([ours.token_bytes(t) for t in token_ids]) == " ab  aꙮ b"
    with pytest.raises(creche.InvalidRequestError, match="no chat template"):
        ours.render(creche.Chat([{"role": "user", "content": "a"}]))


@pytest.mark.model
def test_a_published_sentencepiece_tokenizer_streams_what_it_adds_to_its_prompt():
    folder = snapshot_download("google-t5/t5-small", allow_patterns=["config.json", "tokenizer*.json"])
    ours, theirs, rng = HubTokenizer(Path(folder)), AutoTokenizer.from_pretrained(folder), random.Random(0)
    decode = partial(theirs.decode, clean_up_tokenization_spaces=False)
    for vocabulary in [range(3, 32000), range(3, 40)] * 50:
        prompt, answer = ours.encode("Once upon", add_special_tokens=False), rng.choices(vocabulary, k=30)
        assert decode(prompt) + stream_text([ours.token_bytes(t) for t in answer]) == decode(prompt + answer)
