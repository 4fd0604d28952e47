"""Get an answer that fits a JSON schema: python examples/json_output.py [MODEL]"""

import json
import sys

import trio

import creche

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "population": {"type": "integer", "minimum": 1, "maximum": 50_000_000},
    },
    "required": ["name", "continent", "population"],
    "additionalProperties": False,
}


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    sampling = creche.Sampling(temperature=0, structured=creche.Structured(json_schema=CITY))
    async with creche.open_engine(model) as engine:
        result = await engine.generate([{"role": "user", "content": "Describe Paris in JSON."}], sampling)
    print(json.dumps(json.loads(result.text), indent=2))


trio.run(main, *sys.argv[1:])
