"""creche: an LLM serving engine that no request can leak, hang or kill.

llm = creche.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
results = llm.generate(["Once upon a time"], creche.Sampling(max_tokens=32))

Under trio, use `creche.open_engine`, and under asyncio, `creche.aio.open_engine`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from creche.engine import events
from creche.engine.api import Engine
from creche.engine.chats.message import ToolCall
from creche.engine.chats.results import ChatDelta, ChatResult
from creche.engine.chats.stream import ChatStream
from creche.engine.device.protocol import Logprob
from creche.engine.errors import (
    AbortedError,
    CrecheError,
    DeadlineError,
    EngineStoppedError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    OverShareError,
    StartupError,
)
from creche.engine.facades.blocking import LLM, BlockingStream
from creche.engine.grammars.structured import Structured
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.reporting.status import RequestStatus, Status
from creche.engine.requests.pooling import Pooled, Pooling
from creche.engine.requests.results import Delta, Result, Usage
from creche.engine.requests.sampling import Sampling
from creche.engine.requests.stream import Stream
from creche.engine.requests.tenant import Tenant
from creche.engine.startup import open_engine
from creche.engine.text.prompts import Chat, Pair, Prompt, Text
from creche.engine.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from creche import aio as aio
else:

    def __getattr__(name):
        """Only a program that uses `creche.aio` imports asyncio."""
        if name == "aio":
            return import_module("creche.aio")
        raise AttributeError(f"module 'creche' has no attribute {name!r}")


__all__ = [
    "LLM",
    "AbortedError",
    "BlockingStream",
    "Chat",
    "ChatDelta",
    "ChatResult",
    "ChatStream",
    "CrecheError",
    "DeadlineError",
    "Delta",
    "Engine",
    "EngineStoppedError",
    "GenerationError",
    "InvalidRequestError",
    "Logprob",
    "Options",
    "OverShareError",
    "OverloadedError",
    "Pair",
    "Pooled",
    "Pooler",
    "Pooling",
    "Prompt",
    "RequestStatus",
    "Result",
    "Sampling",
    "StartupError",
    "Status",
    "Stream",
    "Structured",
    "Tenant",
    "Text",
    "ToolCall",
    "Usage",
    "events",
    "open_engine",
]
