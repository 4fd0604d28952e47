"""A body that is decoded in slices means what it does in one piece."""

import json
import tracemalloc
from unittest import mock

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import creche
from creche.http.transport import decoding
from creche.http.transport.encoding import encode, slices
from creche.nursery import at_once

TEXT = st.text('a,:[]{}"\\ é🦩\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=25,
)
BODIES = st.builds(
    lambda fields, indent, ascii: json.dumps(fields, indent=indent, ensure_ascii=ascii).encode(),
    st.dictionaries(TEXT, VALUES, max_size=4),
    st.sampled_from([None, 1]),
    st.booleans(),
)


def decode(data, slice_bytes=decoding.SLICE_BYTES, charge=lambda num_bytes: None):
    with mock.patch.object(decoding, "SLICE_BYTES", slice_bytes):
        return at_once(decoding.decode_object(data, charge))


@settings(max_examples=300)
@given(BODIES, st.integers(2, 40))
@example(b'{"a": 1, "b": [2], "a": [3, [4, 5], 6], "b": {"c": 1, "d": 2, "c": [7, 8, 9]}}', 24)
@example(b'{"a": [1, 2, 3, 4, 5, 6], "a": 7, "b": [8, 9]}', 20)
@pytest.mark.slow
def test_any_slices_give_what_the_whole_gives(body, slice_bytes):
    assert json.dumps(decode(body, slice_bytes)) == json.dumps(json.loads(body))


@settings(max_examples=300)
@given(BODIES, st.integers(2, 12), st.sampled_from([b"", *(bytes([b]) for b in b',:[]{}"\\0\xff')]), st.data())
@pytest.mark.slow
def test_slices_accept_a_damaged_body_only_if_the_whole_is_json(body, slice_bytes, damage, data):
    at = data.draw(st.integers(0, len(body)))
    body = body[:at] + damage + body[at + data.draw(st.sampled_from([0, 1, len(body)])) :]
    try:
        expected = decoding.DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        with pytest.raises(creche.InvalidRequestError, match="must be a JSON object"):
            decode(body, slice_bytes)
    else:
        assert decode(body, slice_bytes) == expected


def test_an_error_names_its_place_in_the_whole_body():
    body = b'{"a": [' + b"1, " * 20_000 + b"?, 1]}"
    with pytest.raises(creche.InvalidRequestError, match=rf"\(byte {body.index(b'?')}\)"):
        decode(body)


@pytest.mark.parametrize("slice_bytes", [7, 10**6])
def test_64_levels_pass_and_the_field_with_more_is_named(slice_bytes):
    def body(depth):
        return b'{"a": [1, 2], "deep": %s1%s, "b": 1}' % (b"[0, " * depth, b"]" * depth)

    assert decode(body(64), slice_bytes) == json.loads(body(64))
    with pytest.raises(creche.InvalidRequestError, match="deep may be nested") as caught:
        decode(body(65), slice_bytes)
    assert caught.value.param == "deep"


def test_marks_count_towards_the_limits_only_outside_strings():
    assert len(decode(json.dumps({"code": "[{:" * 600_000}).encode())["code"]) == 1_800_000
    with pytest.raises(creche.InvalidRequestError, match="250000 keys"):
        decode(json.dumps(dict.fromkeys(range(250_001), 0)).encode())


@pytest.mark.parametrize("item", [1e308, 1000, "ab", [], {}, {"a": [1.5]}, "🦩" + "a" * 999])
@pytest.mark.slow
def test_the_charge_covers_the_objects_that_are_made(item):
    body, charges = json.dumps({"x": [item] * (300_000 // len(json.dumps(item)))}).encode(), []
    tracemalloc.start()
    fields = decode(body, charge=charges.append)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert fields and held <= sum(charges) < 5 * held


@given(VALUES)
def test_a_reply_in_slices_is_the_reply_in_one_piece(value):
    with mock.patch.multiple("creche.http.transport.encoding", CHARACTERS_IN_A_SLICE=2, ITEMS_IN_A_SLICE=2):
        assert b"".join(slices(value)) == encode(value)
        assert b"".join(slices({"a": iter([value] * 5), "b": iter(())})) == encode({"a": [value] * 5, "b": []})
