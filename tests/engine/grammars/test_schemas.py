"""Rewriting schemas. The judge is the jsonschema package, given the schema as the client wrote it."""

import datetime
import json
import re
import uuid
from itertools import combinations, product

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from creche.engine.grammars.schemas import strings
from support.grammars import Language, problem

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def obj(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": INT}


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def fits(value, schema):
    return jsonschema.validators.validator_for(schema)(schema).is_valid(value)


PETS = {"cat": obj("kind", kind={"const": "cat"}), "dog": obj("kind", kind={"enum": ["dog", "pup"]})}
A, AB = {"a": 1}, {"a": 1, "b": 2}
# A schema, values that must be allowed, and values that must not.
ENFORCED = {
    "names that say nothing": (keyed(TEXT), [{}, {"x y": 1}], [{"a": "b"}]),
    "names from an enum": (keyed(ref("k")) | {"$defs": {"k": {"enum": ["a", "b"]}}}, [A, AB], [{"c": 1}]),
    "names by pattern": (keyed({"pattern": "^[ab]$"}), [A, AB], [{"c": 1}, {"a": "b"}]),
    "names by length": (keyed({"maxLength": 2}), [{"é\n": 1}], [{"abc": 1}]),
    "names that rule out a listed one": (obj(a=INT, bb=INT) | keyed({"maxLength": 1}), [A], [{"bb": 1}]),
    "an annotating format": (TEXT | {"format": "path", "maxLength": 3}, ["a/b"], ["a/bc"]),
    "a format that is enforced": (TEXT | {"format": "date"}, ["2024-02-29"], ["soon"]),
    "a uuid's version": (TEXT | {"format": "uuid4"}, [str(uuid.UUID(int=7, version=4))], ["a"]),
    "properties named as keywords": (
        obj("format", "not", format=INT, **{"not": INT, "$id": TEXT, "nullable": INT}),
        [{"format": 1, "not": 2, "$id": "x", "nullable": 3}],
        [{"not": 2}],
    ),
    "data that looks like a schema": (
        {"const": {"format": "path", "$ref": "#/x"}, "default": {"not": 1}},
        [{"format": "path", "$ref": "#/x"}],
        [{"$ref": "#/x"}],
    ),
    "keywords of other types": (TEXT | {"required": True, "uniqueItems": True}, ["a"], [1]),
    "oneOf by a tag, through refs": (
        {"oneOf": [ref("cat"), ref("dog")], "$defs": PETS},
        [{"kind": "cat"}, {"kind": "pup"}],
        [{}],
    ),
    "oneOf by a tag with a default": (
        {"oneOf": [obj(k={"const": 1}), obj(k={"const": 2})], "discriminator": {"propertyName": "k"}},
        [{"k": 1}, {"k": 2}],
        [{}],
    ),
    "oneOf by values": ({"oneOf": [{"const": 1}, {"const": True}, {"const": 2}]}, [1, True, 2], [3]),
    "oneOf by range": ({"oneOf": [INT | {"exclusiveMaximum": 0}, INT | {"minimum": 0}]}, [-1, 0], ["a"]),
    "oneOf by what is required": ({"oneOf": [obj("a", a=INT), obj("b", b=INT)]}, [A, {"b": 2}], [AB]),
    "exactly one of two properties": (
        obj(a=INT, b=INT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [A, {"b": 2}],
        [{}, AB],
    ),
    "a small set": (set_of({"enum": ["a", "b", 1]}), [[], ["b", "a"], [1, "a", "b"]], [["a", "a"]]),
    "a set of equal numbers": (set_of({"enum": [1, 1.0, True]}), [[1, True]], [[1, 1]]),
    "a set of at most one": (set_of(TEXT, maxItems=1), [["a"]], [["a", "b"]]),
    "a set or null": (set_of({"type": "boolean"}, type=["array", "null"]), [None, [True]], [[True, True]]),
    "never": ({"anyOf": [{"not": {}}, INT]}, [1], ["a"]),
    "an old tuple": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [INT], "additionalItems": NULL},
        [[1, None]],
        [[1, 2]],
    ),
    "a ref into a rewritten place": (
        obj(a={"oneOf": [INT, NULL]}, b={"$ref": "#/properties/a/oneOf/0"}),
        [AB],
        [{"b": None}],
    ),
    "refs by id and anchor": (
        obj(a={"$ref": "inner"}, b={"$ref": "#n"})
        | {
            "$id": "https://example.com/root",
            "$defs": {"x": NULL | {"$anchor": "n"}, "y": ref("x") | {"$id": "inner", "$defs": {"x": INT}}},
        },
        [{"a": 1, "b": None}],
        [{"a": None}, {"b": 1}],
    ),
    "a cycle with siblings": (obj(a={"$ref": "#", "required": ["b"]}, b=INT), [{"a": {"b": 1}}], [{"a": {}}]),
    "listed properties": (obj(a=INT, b=obj(c=INT)), [A, {"b": {"c": 1}}], [{"z": 1}, {"b": {"z": 1}}]),
    "no properties": ({"type": "object", "properties": {}}, [{}], [A]),
    "any object": ({"type": "object"}, [AB], [1]),
    "others asked for": (obj(a=INT) | {"additionalProperties": True}, [AB], []),
    "others asked for beside": ({"allOf": [obj(a=INT), {"additionalProperties": INT}]}, [AB], []),
    "others needed": (obj("a", a=INT) | {"minProperties": 2}, [AB], [A]),
    "at least one": (obj(a=INT, b=INT) | {"minProperties": 1}, [A, AB], [{}, {"z": 1}]),
    "required but not listed": (obj("b", a=INT), [AB], [AB | {"z": 1}]),
    "a pattern beside": (obj(a=INT) | {"patternProperties": {"^b": INT}}, [AB], [{"z": 1}]),
    "a pattern over a listed one": (
        obj("x", x=obj("a", a=INT)) | {"patternProperties": {"x": obj("b", b=INT)}},
        [{"x": AB}],
        [{"x": A}],
    ),
    "halves": ({"allOf": [obj("a", a=INT), obj("b", b=INT)]}, [AB], [AB | {"z": 1}]),
    "halves inside": ({"allOf": [obj(x=obj("a", a=INT)), obj(x=obj("b", b=INT))]}, [{"x": AB}], [{"z": 1}]),
    "a base that is also used alone": (
        obj(x=ref("a"), y=ref("a") | obj("b", b=INT)) | {"$defs": {"a": obj(a=INT)}},
        [{"x": A, "y": AB}],
        [{"x": AB}],
    ),
    "branches beside": (obj(a=INT) | {"anyOf": [obj("b", b=INT), obj("c", c=INT)]}, [AB], [AB | {"z": 1}]),
    "a const beside": (obj(x=obj(a=INT)) | {"const": {"x": AB}}, [{"x": AB}], [{"x": A}]),
}


@pytest.mark.parametrize("schema, allowed, forbidden", ENFORCED.values(), ids=ENFORCED)
def test_a_rewritten_schema_allows_what_it_should_and_only_what_fits(schema, allowed, forbidden):
    language = Language(json_schema=schema)
    for value in allowed:
        assert fits(value, schema) and json.dumps(value, ensure_ascii=False) in language, value
    for value in forbidden:
        assert json.dumps(value) not in language, value
    if "minProperties" not in schema:  # llguidance may count one invented name twice
        assert all(fits(json.loads(answer), schema) for answer in language.samples(10))


@pytest.mark.parametrize("schema", [INT, {"enum": [1]}, {"allOf": [ref("n")]}, ref("n")])
def test_nullable_adds_null(schema):
    schema = schema | {"$defs": {"n": INT}}
    language = Language(json_schema=schema | {"nullable": True})
    assert "null" in language and "1" in language and '"a"' not in language
    assert "null" not in Language(json_schema=schema | {"nullable": False})


def test_every_subset_of_nine_values_can_be_written():
    language = Language(json_schema=set_of({"enum": list("abcdefghi")}))
    assert all(json.dumps(subset) in language for n in (0, 1, 8, 9) for subset in combinations("abcdefghi", n))
    assert '["a", "a"]' not in language


def test_a_one_of_with_a_thousand_tags_is_taken():
    language = Language(json_schema={"oneOf": [{"const": f"c{n}", "title": "A code"} for n in range(1000)]})
    assert '"c999"' in language


def test_a_one_of_too_wide_to_compare_in_pairs_is_left_to_llguidance():
    branches = [obj(f"k{n}", **{f"k{n}": INT}) | {"additionalProperties": False} for n in range(400)]
    assert '{"k399": 1}' in Language(json_schema={"oneOf": branches})


def nested(depth):
    return '{"items": ' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    "schema, words",
    [
        (set_of(TEXT), '"uniqueItems"'),
        (set_of({"enum": list(range(10))}), '"uniqueItems"'),
        (set_of({"enum": [1, 2], "minimum": 2}), '"uniqueItems"'),
        (keyed({"pattern": "a", "maxLength": 3}), '"propertyNames"'),
        (keyed({"format": "email"}), '"propertyNames"'),
        ({"oneOf": [INT, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
        ({"oneOf": [obj(k={"const": 1}), obj(k={"const": 2})]}, "oneOf"),
        ({"oneOf": [{"properties": {"k": {"const": n}}, "required": ["k"]} for n in (1, 2)]}, "oneOf"),
        ({"oneOf": [INT | {"nullable": True}, TEXT | {"nullable": True}]}, "oneOf"),
        ({"not": INT}, '"not"'),
        ({"not": {}}, "no value fits"),
        ({"if": INT, "then": {"minimum": 1}}, '"if"'),
        ({"dependentRequired": {"a": ["b"]}}, '"dependentRequired"'),
        ({"allOf": [obj(a=INT)], "unevaluatedProperties": False}, '"unevaluatedProperties"'),
        ({"type": "str"}, '"type"'),
        ({"required": "a"}, '"required"'),
        ({"$ref": "other.json"}, "not in the schema"),
        ({"$ref": "#"}, "back to itself"),
        ({"type": "object", "anyOf": [{"$ref": "#"}]}, "back to itself"),
        pytest.param(nested(200), "too deeply nested", id="deep"),
        pytest.param(nested(20_000), "too deeply nested", id="very deep"),
        ('{"const": NaN}', "not JSON"),
        ("[]", "JSON object"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, words):
    said = problem(json_schema=schema)
    assert words in said and not re.search("lenient|coerce|Enable", said)


@pytest.mark.parametrize("pattern", strings.WITHOUT_LOOK_AHEAD, ids=["email", "duration", "decimal"])
def test_a_pattern_without_its_look_ahead_matches_the_same(pattern):
    pieces, head, tail = {
        "@": ([".", "a", "'", "-"], "", "@b.cd"),
        "P": (["1W", "1Y", "1M", "1D", "T", "1H", "1.5S"], "P", ""),
        "+": (["+", "-", "0", "1", "."], "", ""),
    }[next(mark for mark in "@P+" if mark in pattern)]
    before, after = re.compile(pattern), re.compile(strings.WITHOUT_LOOK_AHEAD[pattern])
    texts = [head + "".join(middle) + tail for n in range(6) for middle in product(pieces, repeat=n)]
    matched = list(filter(before.search, texts))
    assert matched == list(filter(after.search, texts))
    assert json.dumps(matched[-1]) in Language(json_schema=TEXT | {"pattern": pattern})


def test_names_that_are_dates_are_those_of_the_calendar():
    language = Language(json_schema=keyed({"format": "date"}))
    for year, month, day in product([0, 4, 1900, 2000, 2023, 2024], range(14), [0, 1, 28, 29, 30, 31, 32]):
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        assert (f'{{"{year:04}-{month:02}-{day:02}": 1}}' in language) == exists


NAMES = st.sampled_from("ab")
LEAVES = st.sampled_from(
    [
        True,
        False,
        INT,
        NULL,
        {"const": 1},
        {"enum": [1, None, A]},
        {"required": ["a"]},
        {"required": ["b"]},
        ref("d"),
    ]
)
VALUES = [1, 2, None, [], [1], [{}], {}, A, AB, {"b": None}, {"a": AB}, {"a": A, "b": A}, {"a": {}, "z": 1}]


def keywords(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    options = {
        "properties": st.dictionaries(NAMES, inner),
        "required": st.lists(NAMES, unique=True),
        "additionalProperties": inner,
        "patternProperties": st.dictionaries(st.just("^a"), inner),
        "propertyNames": st.sampled_from([TEXT, {"enum": ["a"]}, {"pattern": "^a"}]),
        "items": inner,
        "prefixItems": several,
        "uniqueItems": st.booleans(),
        "allOf": several,
        "anyOf": several,
        "oneOf": several,
    }
    chosen = st.lists(st.sampled_from([*options, "properties", "oneOf"]), min_size=1, max_size=3, unique=True)
    kind = st.sampled_from([{}, {"type": "object"}, {"type": "object"}, {"type": "array"}])
    drawn = chosen.flatmap(lambda keys: st.fixed_dictionaries({key: options[key] for key in keys}))
    return st.builds(lambda a, b: a | b, kind, drawn)


@settings(max_examples=150)
@given(keywords(st.recursive(LEAVES, keywords, max_leaves=6)))
@pytest.mark.slow
def test_any_answer_fits_the_original_and_no_schema_is_made_impossible(schema):
    schema = schema | {"$defs": {"d": obj(a=ref("d"), b=INT)}}
    if (said := problem(json_schema=schema)) is None:
        for answer in Language(json_schema=schema).samples(6, max_bytes=150):
            assert fits(json.loads(answer), schema), answer
    elif re.search("no value fits|nsatisfiable", said):
        assert not any(fits(value, schema) for value in VALUES), said


VOCABULARY = """type enum const $ref $id allOf oneOf items prefixItems properties patternProperties
    propertyNames required uniqueItems format pattern minItems maxItems minimum discriminator propertyName
    nullable x-guidance # #/items object array string"""
WORDS = st.sampled_from(VOCABULARY.split())
JUNK = st.recursive(
    WORDS | st.sampled_from([None, True, False, -1, 2, 0.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=150)
@given(st.dictionaries(WORDS, JUNK, max_size=4))
@example({"oneOf": []})
@example({"$id": "http://[", "const": "\\ud800"})
@pytest.mark.slow
def test_a_malformed_schema_gets_a_verdict_and_not_an_exception(schema):
    problem(json_schema=schema)
