"""What a grammar adds to a step of 32 rows: python bench/grammar.py [MODEL]"""

import sys
from statistics import mean, median

import trio

import creche

PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}}
ITEM = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 20}


async def step_ms(engine: creche.Engine, structured: creche.Structured | None) -> float:
    seen: list[creche.events.Event] = []
    sampling = creche.Sampling(n=32, max_tokens=40, ignore_eos=True, structured=structured)
    with engine.observe(seen.append):
        await engine.generate("A list of people, in JSON:\n", sampling)
    steps = [event for event in seen if isinstance(event, creche.events.Stepped)]
    return 1000 * mean(step.duration_s for step in steps if step.num_rows == step.num_tokens == 32)


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    async with creche.open_engine(model, use_tqdm_on_load=False) as engine:
        shape = creche.Structured(json_schema=SCHEMA)
        pairs = [(await step_ms(engine, None), await step_ms(engine, shape)) for _ in range(5)]
    for plain, constrained in pairs:
        print(f"{plain:.1f} ms plain, {constrained:.1f} ms with a grammar")
    print(f"median ratio {median(constrained / plain for plain, constrained in pairs):.3f}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
