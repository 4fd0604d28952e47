"""Race two prompts, and cancel the loser: python examples/race.py [MODEL]"""

import sys

import trio

import creche

QUESTIONS = ["What is the capital of France? Be brief.", "Tell the history of France in great detail."]


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    async def ask(question: str) -> None:
        messages = [{"role": "user", "content": question}]
        result = await engine.generate(messages, creche.Sampling(temperature=0), request_id=question)
        print(f"Winner: {result.text}")
        race.cancel_scope.cancel()  # which is all it takes to free the other's blocks

    def report(event: creche.events.Event) -> None:
        if isinstance(event, creche.events.Ended):
            print(f"{event.outcome} after {event.num_tokens} tokens: {event.request_id}")

    async with creche.open_engine(model) as engine:
        with engine.observe(report):
            async with trio.open_nursery() as race:
                for question in QUESTIONS:
                    race.start_soon(ask, question)
        print(f"Requests left: {len(engine.status().requests)}")


trio.run(main, *sys.argv[1:])
