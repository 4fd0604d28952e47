"""Structured output on the real model."""

import json
from functools import partial

import jsonschema
import pytest

import creche
from creche import Sampling, Structured, events
from creche.engine.grammars import checker
from support import MODEL
from support.simulated import gather, settled

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("preloaded")]


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT, SMALL = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    {"type": "boolean"},
    SMALL,
    {"const": "ꙮ"},
    {"enum": ["red", 3, None, {"a": [1]}]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 3, "maxLength": 20},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [SHORT, {"type": "null"}], "items": False, "minItems": 2},
    record(name=SHORT, age=SMALL),
    record(point=record(x=SMALL, y=SMALL), tags={"type": "array", "items": SHORT, "maxItems": 2}),
    record(name=SHORT, note=SHORT) | {"required": []},
    record(**{'quo"te': {"type": ["boolean", "null"]}, "é": SMALL}),
    {"anyOf": [record(cat=SHORT), record(dog=SMALL)]},
    {"oneOf": [SHORT, SMALL]},
    {"allOf": [SMALL, {"minimum": 100}]},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"type": "object"},
]


async def test_200_answers_in_20_schemas_validate_at_depth_8_under_preemption():
    def ask(number):
        sampling = Sampling(
            n=10, seed=number, max_tokens=48, structured=Structured(json_schema=SCHEMAS[number])
        )
        return engine.generate("An example, in JSON, of the data that we talked about:\n", sampling)

    seen = []
    async with creche.open_engine(MODEL, num_scheduler_steps=8, num_gpu_blocks_override=16) as engine:
        with engine.observe(seen.append):
            results = await gather(*(partial(ask, number) for number in range(20)))
        await settled(engine)
        assert (await ask(12)).choices == results[12].choices, "the same in company"
    finished = [
        (s, c)
        for s, result in zip(SCHEMAS, results, strict=True)
        for c in result.choices
        if c.finish_reason == "stop"
    ]
    for schema, choice in finished:
        jsonschema.validate(json.loads(choice.text), schema, format_checker=jsonschema.FormatChecker())
    num_preemptions = sum(isinstance(event, events.Preempted) for event in seen)
    print(f"{len(finished)} finished, {num_preemptions} preemptions")
    assert len(finished) >= 150 and num_preemptions > 0


async def test_a_grammar_that_crashes_or_stalls_its_compiler_is_refused_alone(monkeypatch):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {}}
    async with creche.open_engine(MODEL) as engine:
        with pytest.raises(creche.InvalidRequestError, match="too deeply nested"):
            await engine.generate(
                "a", Sampling(structured=Structured(json_schema={"$ref": "#/$defs/0", "$defs": chain}))
            )
        # Inside a grammar the schema is not rewritten, so it reaches llguidance and overflows its stack.
        inline = "start: %json " + json.dumps({"$ref": "#/$defs/0", "$defs": chain})
        with pytest.raises(creche.InvalidRequestError, match="too deeply nested or too large"):
            await engine.generate("a", Sampling(structured=Structured(grammar=inline)))
        with monkeypatch.context() as impatient, pytest.raises(creche.InvalidRequestError, match="simplify it"):
            impatient.setattr(checker, "COMPILE_TIMEOUT_S", 0.5)
            await engine.generate("a", Sampling(structured=Structured(regex="a?" * 100_000)))
        result = await engine.generate("a", Sampling(structured=Structured(grammar='root ::= "yes" | "no"')))
        assert (result.text in ("yes", "no"), engine.status().workers[0].restarts) == (True, 0)


async def test_requests_with_one_grammar_and_different_schemas_each_get_their_own():
    async with creche.open_engine(MODEL) as engine:
        for value in ("left", "right"):
            shape = Structured(grammar='?start: "= " @schema_0', schemas={"the side": {"const": value}})
            assert (await engine.generate("a", Sampling(structured=shape))).text == f'= "{value}"'


async def test_a_refusal_has_the_label_of_the_schema_at_fault():
    async with creche.open_engine(MODEL) as engine:
        shape = Structured(grammar="start: @schema_0 @schema_1", schemas={"fine": {}, "odd": {"type": "odd"}})
        with pytest.raises(creche.InvalidRequestError) as refused:
            await engine.generate("a", Sampling(structured=shape))
        assert (refused.value.param, refused.value.schema) == ("structured", "odd")
