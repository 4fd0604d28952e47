"""Embed creche in a FastAPI app: uvicorn --app-dir examples fastapi_app:app

It needs `pip install fastapi uvicorn`. MODEL in the environment names another model. Try it, and press Ctrl-C:
curl -N 'localhost:8000/stream?question=Tell+me+a+long+story'
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

import creche

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with creche.aio.open_engine(MODEL, max_num_seqs=32) as app.state.engine:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/stream")
async def stream(question: str, max_tokens: int = 1000) -> StreamingResponse:
    """FastAPI cancels a streamed reply whose client hangs up, and that frees the request."""

    async def words() -> AsyncIterator[str]:
        chat, sampling = [{"role": "user", "content": question}], creche.Sampling(max_tokens=max_tokens)
        async with app.state.engine.stream_chat(chat, sampling) as deltas:
            async for delta in deltas:
                yield delta.content

    return StreamingResponse(words(), media_type="text/plain")


@app.get("/answer")
async def answer(request: Request, question: str, max_tokens: int = 1000) -> str:
    """FastAPI lets a plain route run on after its client has gone, so this one watches for that itself."""
    chat, sampling = [{"role": "user", "content": question}], creche.Sampling(max_tokens=max_tokens)
    async with asyncio.TaskGroup() as tasks:
        answering = tasks.create_task(app.state.engine.chat(chat, sampling))
        watching = tasks.create_task(hang_up(request))
        watching.add_done_callback(lambda _: answering.cancel())
        answering.add_done_callback(lambda _: watching.cancel())
    return "" if answering.cancelled() else answering.result().content


async def hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


@app.get("/load")
async def load() -> dict[str, int]:
    status = app.state.engine.status()
    return {"requests": len(status.requests), "blocks": status.blocks.held}
