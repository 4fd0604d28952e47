"""Use creche from a plain script or a notebook: python examples/blocking.py [MODEL]"""

import json
import sys

import creche

WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "properties": {"city": {"enum": ["London", "Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = creche.LLM(model, max_num_seqs=32)

    prompts = ["Once upon a time", "The capital of France is"]
    results = llm.generate(prompts, creche.Sampling(max_tokens=12, temperature=0))
    for prompt, result in zip(prompts, results, strict=True):
        print(repr(prompt + result.text))

    with llm.stream([{"role": "user", "content": "Tell me a long story."}]) as stream:
        for delta in stream:
            print(delta.text, end="", flush=True)
            if stream.usage.completion_tokens >= 16:
                break  # leaving the block by any route frees the request

    (reply,) = llm.chat(
        [{"role": "user", "content": "What is the weather in Paris?"}],
        creche.Sampling(temperature=0),
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    for call in reply.tool_calls:
        print(f"\nThe model calls {call.name} with {json.loads(call.arguments)}")
    print(f"Requests left: {len(llm.status().requests)}")


main(*sys.argv[1:])
