"""The schemas that pydantic and zod write for ordinary types. Run with `-s` to see the figures."""

import json
from pathlib import Path

import jsonschema
import pytest

from support import pydantic_types
from support.grammars import Language, problem

ZOD = (Path(__file__).parent / "corpus" / "zod.jsonl").read_text().splitlines()
CORPUS = pydantic_types.schemas() | dict(map(json.loads, ZOD))
# No grammar can keep any number of strings or integers distinct.
REFUSED = {"pydantic stringSet", "pydantic intSet", "zod3 set"}


def test_under_3_percent_are_refused_and_each_refusal_names_its_keyword():
    problems = {name: said for name, schema in CORPUS.items() if (said := problem(json_schema=schema))}
    print(f"{len(problems)} of {len(CORPUS)} refused")
    assert problems.keys() == REFUSED and all("uniqueItems" in said for said in problems.values())
    assert len(CORPUS) >= 150 and len(problems) < 0.03 * len(CORPUS)


@pytest.mark.parametrize("writer", ["pydantic", "zod3", "zod4"])
@pytest.mark.slow
def test_every_answer_fits_the_schema_as_it_was_written(writer):
    for name, schema in CORPUS.items():
        if name.startswith(writer) and name not in REFUSED:
            validator = jsonschema.validators.validator_for(schema)(schema)
            answers = list(Language(json_schema=schema).samples(8))
            assert answers or name.endswith("includes"), name  # a random walk does not hit on ".org"
            for answer in answers:
                assert validator.is_valid(json.loads(answer)), (name, answer)
