import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from creche.engine.formats.calls import FORMATS, detect_format
from creche.engine.formats.channels import CHANNEL_TAGS
from creche.engine.formats.splitter import Reading, Splitter

ARGS = '{"city": "a } \\" ]", "days": [1, {"x": null}]}'
CALL = f'{{"name": "f", "arguments": {ARGS}}}'
XML = (
    '<tool_call>\n<function=f>\n<parameter=city>\na } " ]\n</parameter>\n'
    '<parameter=days>\n[1, {"x": null}]\n</parameter>\n</function>\n</tool_call>'
)
PYTHON = """f(city='a } " ]', days=(1, {'x': None},))"""
GEMMA = '<|tool_call>call:f{city:<|"|>a } " ]<|"|>,days:[1,{x:null}]}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
TOOLS = {"f": {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}, "g": {}}
CASES = [
    (
        "hermes",
        None,
        f"Sure.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}",
        ("", "Sure.", [("f", ARGS)] * 2),
    ),
    ("hermes", None, f'<tool_call>{{"arguments": {ARGS}, "name": "g"}}</tool_call>', ("", "", [("g", ARGS)])),
    ("hermes", None, '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
    ("hermes", None, '<tool_call>{"name": "f", "arguments": {"ci', ("", "", [("f", '{"ci')])),
    (
        "hermes",
        None,
        'a <tool_call>{"name": "other"} <tool_c',
        ("", 'a <tool_call>{"name": "other"} <tool_c', []),
    ),
    (
        "llama3_json",
        None,
        f'<|python_tag|>{{"name": "f", "parameters": {ARGS}}}; {CALL}',
        ("", "", [("f", ARGS)] * 2),
    ),
    ("llama3_json", None, ' {"name": "Bob", "age": 3}', ("", ' {"name": "Bob", "age": 3}', [])),
    ("hermes", None, f'<tool_call>{{"a": [<tool_call>{CALL}', ("", '<tool_call>{"a": [', [("f", ARGS)])),
    ("mistral", None, f"[TOOL_CALLS]x[TOOL_CALLS]f{ARGS}", ("", "[TOOL_CALLS]x", [("f", ARGS)])),
    ("mistral", None, f"[TOOL_CALLS] [{CALL}, {CALL}]", ("", "", [("f", ARGS)] * 2)),
    ("mistral", None, f"Ok[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g{{}}", ("", "Ok", [("f", ARGS), ("g", "{}")])),
    ("required", None, f'[{CALL}, {{"na', ("", "", [("f", ARGS)])),
    ("named", False, f"<think>hm</think>{ARGS}", ("hm", "", [("f", ARGS)])),
    (None, False, "\n<think>\na </thin b</think>\n\nc <think>", ("a </thin b", "c <think>", [])),
    (None, True, "begun</think>done", ("begun", "done", [])),
    (None, True, "cut off </thi", ("cut off </thi", "", [])),
    (None, False, " <thin", ("", " <thin", [])),
    ("hermes", False, f"<think><tool_call></think><tool_call>{CALL}", ("<tool_call>", "", [("f", ARGS)])),
    ("hermes", None, f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [("f", ARGS)] * 2)),
    ("hermes", None, f'<tool_call>{{"name": "f", "arguments": {json.dumps(ARGS)}}}', ("", "", [("f", ARGS)])),
    ("mistral", None, f"[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{ARGS}" * 2, ("", "", [("f", ARGS)] * 2)),
    ("qwen3_coder", None, f"Ok.{XML}\n{XML}", ("", "Ok.", [("f", ARGS)] * 2)),
    ("qwen3_xml", True, "hm</think>\n<tool_call>\n<function=g>\n</function>", ("hm", "", [("g", "{}")])),
    ("qwen3_xml", None, "<tool_call><function=f><parameter=city>\nPa", ("", "", [("f", '{"city": "Pa')])),
    ("qwen3_xml", None, "<tool_call><function=h></function>", ("", "<tool_call><function=h></function>", [])),
    ("pythonic", None, f"[{PYTHON}, g()]", ("", "", [("f", ARGS), ("g", "{}")])),
    ("pythonic", None, f"<|python_start|>[f(**{ARGS})]<|python_end|>", ("", "", [("f", ARGS)])),
    ("pythonic", None, "[1, 2] and f(x)", ("", "[1, 2] and f(x)", [])),
    ("pythonic", None, "f(x) is a function", ("", "f(x) is a function", [])),
    ("lfm2", None, f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>Ok", ("", "Ok", [("f", ARGS)])),
    ("gemma4", None, f"{GEMMA}<|tool_call>call:f{ARGS}<tool_call|>", ("", "", [("f", ARGS)] * 2)),
    ("openai", None, f"{ANALYSIS}<|channel|>final<|message|>Hi", ("hm", "Hi", [])),
    (
        "openai",
        None,
        f"{ANALYSIS} to=functions.f<|channel|>commentary json<|message|>{ARGS}",
        ("hm", "", [("f", ARGS)]),
    ),
    (
        "openai",
        None,
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGS}",
        ("", "Wait.", [("f", ARGS)]),
    ),
    ("openai", None, "no header", ("", "no header", [])),
]
FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<think>",
    "</think>",
    CALL,
    '{"name": "f"',
]
FRAGMENTS += ['"arguments":', "<|python_tag|>", *'{}[]",:\\ f<\n']
FRAGMENTS += [
    "<function=f>",
    "<parameter=city>",
    "<parameter=days>",
    "</parameter>",
    "</function>",
    "[f(",
    "call:f{",
]
FRAGMENTS += [
    "[CALL_ID]",
    "<|tool_call>",
    '<|"|>',
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    " to=functions.f",
    *"()='x1",
]


def splitter_for(calls, thinking=None, **reading):
    tags = None if thinking is None else ("<think>", "</think>")
    reading = {"tools": TOOLS, "reasoning_tags": tags} | reading
    return Splitter(Reading(calls=FORMATS.get(calls, calls), **reading), bool(thinking))


def split(calls, thinking, tokens, **reading):
    splitter = splitter_for(calls, thinking, **reading)
    pieces = [p for i, token in enumerate(tokens) for p in splitter.feed(token, final=i == len(tokens) - 1)]

    def text(kind, call=0):
        return "".join(piece.text for piece in pieces if (piece.kind, piece.call) == (kind, call))

    return (
        text("reasoning"),
        text("content"),
        [(text("name", i), text("arguments", i)) for i in range(splitter.num_calls)],
    )


@pytest.mark.parametrize("calls, thinking, text, expected", CASES)
def test_each_format_is_read_whole_and_by_the_character(calls, thinking, text, expected):
    assert json.loads(ARGS)
    assert split(calls, thinking, [text]) == split(calls, thinking, [*text, ""]) == expected


@pytest.mark.parametrize("calls", [*FORMATS, "required", "named", None])
@given(st.sampled_from([None, False, True]), st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.data())
@pytest.mark.slow
def test_any_split_into_tokens_gives_what_the_whole_gives(calls, thinking, fragments, data):
    text = "".join(fragments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    tokens = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    hidden = data.draw(st.sampled_from([(), ("<tool_call>", "[ARGS]", "<|end|>")]))
    assert split(calls, thinking, tokens, hidden=hidden) == split(calls, thinking, [text], hidden=hidden)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.from_regex("[a-z_]{1,5}", fullmatch=True), VALUES, max_size=3))
@pytest.mark.slow
def test_a_pythonic_call_means_what_python_wrote(arguments):
    written = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    ((_, found),) = split("pythonic", None, [f"[f({written})]"])[2]
    assert json.loads(found) == arguments


@pytest.mark.parametrize(
    "schema, text, expected",
    [
        ({"type": "string"}, "007\n  x", "007\n  x"),
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "", ""),
        ({"$ref": "#/$defs/a"}, '{"b": 1}', {"b": 1}),
    ],
)
def test_an_xml_parameter_takes_its_type_from_the_schema(schema, text, expected):
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function>"
    ((_, found),) = split("qwen3_coder", None, [call], tools={"f": {"properties": {"a": schema}}})[2]
    assert json.loads(found) == {"a": expected}


@pytest.mark.parametrize(
    "calls, text, ending",
    [
        ("hermes", f"<tool_call>{CALL}", ""),
        ("llama3_json", CALL, ""),
        ("mistral", f"[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{ARGS}", ""),
        ("qwen3_coder", XML, "\n</tool_call>"),
        ("pythonic", f"[{PYTHON}]", "]"),
        ("gemma4", GEMMA, "<tool_call|>"),
        ("openai", f"<|channel|>commentary to=functions.f<|message|>{ARGS}", ""),
        ("required", f"[{CALL}]", "]"),
        ("named", ARGS, ""),
    ],
)
def test_a_call_is_whole_only_once_it_has_closed(calls, text, ending):
    for length in range(len(text) + 1):
        splitter = splitter_for(calls)
        splitter.feed(text[:length], final=True)
        assert splitter.has_whole_calls == (length >= len(text) - len(ending)), text[:length]


def test_other_tags_of_reasoning_and_markers_that_stray_into_the_text():
    gemma = {"reasoning_tags": ("<|channel>thought", "<channel|>"), "hidden": ("<|channel>", "<channel|>")}
    text = "<|channel>thought\nhm<|channel><channel|>a<channel|>b <chan"
    assert split("gemma4", None, [*text, ""], **gemma) == ("hm", "ab <chan", [])
    assert split(None, True, ["m<|end|><|channel|>final<|message|>Hi"], reasoning_tags=CHANNEL_TAGS)[:2] == (
        "m",
        "Hi",
    )


def test_arguments_stream_before_the_call_is_complete():
    pieces = splitter_for("hermes").feed('<tool_call>{"name": "f", "arguments": {"a', final=False)
    assert [(piece.kind, piece.text) for piece in pieces] == [("name", "f"), ("arguments", '{"a')]


@pytest.mark.parametrize(
    "example, expected",
    [
        (r"<tool_call>{\"name\": N, \"arguments\": A}", "hermes"),
        ("<tool_call><function=N><parameter=P> from call['arguments']", "qwen3_coder"),
        ("<tool_call>N<arg_key>P</arg_key> for tool.parameters", None),
        ("[TOOL_CALLS]", "mistral"),
        ('<|start_header_id|>{"name": N, "parameters": A}', "llama3_json"),
        ("<|tool_call>call:N", "gemma4"),
        ("<|channel|>final<|message|>", "openai"),
        ("", None),
    ],
)
def test_the_format_is_detected_from_the_template(example, expected):
    assert detect_format("{% if tools %}" + example) == expected


@pytest.mark.parametrize("calls, start", [("hermes", '<tool_call>{"a":['), ("mistral", '[TOOL_CALLS][{"a":[')])
def test_false_starts_of_any_length_stay_content(calls, start):
    text = " " * 3000 + start * 300
    assert split(calls, False, [text]) == split(calls, False, [*text, ""]) == ("", text, [])
