"""A reply of the Messages API: its events, and the message that they add up to."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from creche.http.apis.blocks import Block, BlockReply, Json
from creche.http.errors import ApiError
from creche.http.jobs.generation import Generation

DELTAS = {  # for each kind of block, the type of its deltas and their field
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Anthropic signs thinking so that it can trust it when it comes back. Clients keep only what has a signature.
SIGNATURE = "unsigned"


class MessageReply(BlockReply):
    def __init__(self, generation: Generation, model: str, max_model_len: int) -> None:
        super().__init__(generation)
        self._model, self._max_model_len = model, max_model_len

    def began(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.document()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Json:
        kind, field = DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), **self._tail()}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def document(self) -> Json:
        head = {"id": self.generation.stream.id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": map(_content, self.blocks[:]), **self._ending(), **self._tail()}

    def _tail(self) -> Json:
        return {"usage": self._usage(), "system_fingerprint": self.generation.stream.system_fingerprint}

    def _ending(self) -> Json:
        calls = [block for block in self.blocks if block.kind == "call"]
        if self.finish_reason != "stop":
            usage = self.generation.stream.usage
            has_more = usage.completion_tokens != self.generation.job.sampling.max_tokens
            is_full = has_more and usage.prompt_tokens + usage.completion_tokens == self._max_model_len
            reason = self.finish_reason and ("model_context_window_exceeded" if is_full else "max_tokens")
        elif calls and all(block.is_whole and _input(block) for block in calls):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(self.stop_reason, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.stop_reason if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage = self.generation.stream.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic counts the two apart
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(block) or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.data else ""}
    return {"type": "text", "text": block.text}


def _input(block: Block) -> msgspec.Raw | None:
    """A call's arguments, if they are a JSON object."""
    with suppress(msgspec.DecodeError, RecursionError):
        if block.data.startswith(b"{"):
            return msgspec.json.decode(bytes(block.data), type=msgspec.Raw)
    return None
