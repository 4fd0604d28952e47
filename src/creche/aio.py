"""creche under asyncio.

async with creche.aio.open_engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    result = await engine.generate("Once upon a time", creche.Sampling(max_tokens=32))
"""

from creche.engine.facades.aio import Engine, Stream, open_engine

__all__ = ["Engine", "Stream", "open_engine"]
