"""The event loop's work for each token and each slice of a body has a bound. It is counted, not timed."""

import json
from itertools import cycle, islice
from types import SimpleNamespace
from unittest import mock

import pytest
import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st

import creche
from creche.engine.formats.calls import FORMATS
from creche.engine.formats.reader import MAX_REREAD
from creche.engine.formats.splitter import Reading, Splitter
from creche.engine.measuring import VALUES_IN_A_SLICE, measure
from creche.engine.text.stream import TextStream, prepare_stops
from creche.fuzz import SimulatedHardware
from creche.http.transport import decoding
from creche.http.transport.encoding import slices
from creche.nursery import pacing
from support.counting import counting, lines_by_slice
from support.servers import connect, raw_post, read_until, simulated_server

pytestmark = pytest.mark.slow

RUNS = st.lists(st.tuples(st.sampled_from("-xyé"), st.sampled_from([1, 2, 30, 255])), min_size=1, max_size=4)
STOPS = st.lists(RUNS.map(lambda runs: "".join(char * count for char, count in runs)), min_size=1, max_size=4)
TOKENS = st.lists(st.sampled_from(["-", "-" * 80, "x", "y" * 9, "é-"]), min_size=1, max_size=3)


@given(STOPS, TOKENS, st.booleans())
@example(["-" * 1023 + "x", "-" + "y" * 1023], ["-" * 80], True)
def test_stop_strings_cost_the_same_for_each_byte(stops, tokens, may_stop):
    stream, num_bytes = TextStream(prepare_stops(list(islice(cycle(stops), 64)))), 0
    with counting() as count:
        for token in islice(cycle(tokens), 40):
            num_bytes += len(token.encode())
            stream.push(token.encode(), may_stop=may_stop)
            if stream.stopped:
                break
    assert count.lines <= 30 * num_bytes + 300


MARKS = ["<tool_call>", "[TOOL_CALLS]", "<think>", '{"a":[', '{"name": "f"', '{"a":', '\\"', *'{}[]",: f']
MARKS += ["<function=f>", "<parameter=a>", "[f(", "<|tool_call>", "call:f{", "<|channel|>", "<|message|>"]


@pytest.mark.parametrize("calls", {form: name for name, form in FORMATS.items()}.values())
@settings(max_examples=30)
@given(st.lists(st.sampled_from(MARKS), min_size=1, max_size=4).map("".join), st.sampled_from([None, False]))
@example('<tool_call>{"a":[', None)
@example('[TOOL_CALLS][{"a":[', None)
@example('<tool_call>{"a":\\"', None)
@example("    ", False)
def test_splitting_calls_costs_the_same_for_each_token(calls, token, thinking):
    tags = None if thinking is None else ("<think>", "</think>")
    reading = Reading(calls=FORMATS[calls], tools={"f": {}}, reasoning_tags=tags)
    splitter, count = Splitter(reading, bool(thinking)), 4 * MAX_REREAD // len(token)
    lines = lines_by_slice(splitter.feed(token, final=n == count - 1) for n in range(count))
    assert sum(lines) <= 150 * count * len(token)
    assert max(lines) <= 75 * (len(token) + MAX_REREAD)


ITEMS = st.recursive(
    st.sampled_from([1e308, 7, None, "", "a,b", '"\\', "é" * 40]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab["), inner, max_size=2),
    max_leaves=4,
)


def nested(value, depth):
    for level in range(depth):
        value = {"a": value} if level % 2 else [value]
    return value


@settings(max_examples=30)
@given(ITEMS, st.integers(0, 50))
def test_a_body_is_decoded_measured_and_encoded_in_bounded_slices(item, depth):
    items = [item] * (12_000 // len(json.dumps(item)))
    body, sizes = json.dumps({"x": nested(items, depth)}).encode(), []
    spy = SimpleNamespace(
        decode=lambda text, real=decoding.DECODER: sizes.append(len(text)) or real.decode(text)
    )
    with mock.patch.multiple(decoding, SLICE_BYTES=1024, DECODER=spy):
        lines = lines_by_slice(decoding.decode_object(body, lambda num_bytes: None))
    brackets_bytes = 80 * (depth + 8)  # what makes a piece whole
    assert max(sizes) <= 2 * 1024 + brackets_bytes and len(sizes) <= len(body) // 512 + 2
    assert max(lines) <= 8 * 1024 + 40 * depth
    assert max(lines_by_slice(measure(items, 10**6))) <= 100 * VALUES_IN_A_SLICE
    assert max(map(len, slices({"x": iter(items)}))) <= 32 * (len(json.dumps(item)) + 1)


@pytest.mark.parametrize("size", [10**5, 10**6])
def test_a_schema_is_not_gone_through_once_it_is_known_to_be_too_long(size):
    schema = {"enum": [1e308] * size}
    with mock.patch("json.dumps") as dumps, pytest.raises(creche.InvalidRequestError), counting() as count:
        creche.Structured(json_schema=schema)
    assert count.lines < 200 and not dumps.called


class Turns(trio.abc.Instrument):
    """The most lines in one turn of a request's own tasks."""

    def __init__(self, count):
        self.count, self.most = count, 0

    def before_task_step(self, task):
        self.count.lines = 0

    def after_task_step(self, task):
        if task.name.startswith(("request ", "choice ", "creche.http")):
            self.most = max(self.most, self.count.lines)


CHAT = {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": {"name": "f"}}]}
LARGE_REPLIES = [
    ("completions", {"prompt": [[1] * 1500] * 2, "n": 4, "max_tokens": 0, "echo": True, "logprobs": 5}),
    ("completions", {"prompt": [1] * 3000, "max_tokens": 1, "echo": True, "logprobs": 0, "stream": True}),
    ("completions", {"prompt": [[1]] * 400, "max_tokens": 1}),
    ("chat/completions", CHAT | {"max_tokens": 1500, "logprobs": True, "top_logprobs": 5}),
]


@pytest.mark.parametrize(
    "route, body", LARGE_REPLIES, ids=["echoes", "a streamed echo", "choices", "a long chat"]
)
async def test_no_turn_of_the_event_loop_does_much_for_a_large_reply(monkeypatch, route, body):
    monkeypatch.setattr(pacing, "TURN_S", 0)  # every slice is a turn
    hardware = SimulatedHardware(2000, step_ticks=0, tokens_per_tick=10**6)
    async with simulated_server(hardware, http={"tool_call_parser": "hermes"}) as server:
        request = raw_post(body | {"ignore_eos": True}, f"/v1/{route}", "Connection: close\r\n")
        with counting() as count:
            trio.lowlevel.add_instrument(turns := Turns(count))
            async with await connect(server, request) as stream:
                reply = await read_until(stream)
            trio.lowlevel.remove_instrument(turns)
    assert reply.startswith(b"HTTP/1.1 200") and b'"length"' in reply
    assert 1000 < turns.most < 40_000
