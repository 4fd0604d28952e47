"""Replies to chats: the message, its reasoning and its tool calls."""

import secrets
from collections.abc import Sequence

import creche
from creche.http.bodies import ChatBody, Job
from creche.http.parsing.reader import Piece
from creche.http.parsing.splitter import Splitter
from creche.http.replies import Json, Reply, spell

ID_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choice = False

    def __init__(
        self, body: ChatBody, job: Job, model: str, engine: creche.Engine, stream: creche.Stream
    ) -> None:
        super().__init__(body, model, engine, stream)
        self._job = job
        self._with_logprobs = body.logprobs
        self._parallel = body.parallel_tool_calls
        self._splitters: dict[int, Splitter] = {}

    def choice(self, delta: creche.Delta, *, streamed: bool) -> Json:
        message: Json = {}
        tools = self._job.tools
        if (splitter := self._splitters.get(delta.index)) is None:
            thinking = self._stream.starts_thinking(delta.index) if self._job.sampling.reasoning else None
            splitter = self._splitters[delta.index] = Splitter(tools.calls, tools.names, thinking)
            message["role"] = "assistant"
        if tools.calls or self._job.sampling.reasoning:
            message |= self._parts(splitter.feed(delta.text, final=delta.finish_reason is not None), streamed)
        else:
            message["content"] = delta.text

        finish_reason = delta.finish_reason
        if finish_reason == "stop" and splitter.num_calls and tools.calls != "named":
            finish_reason = "tool_calls"
        content = [
            self._token(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._token(*top) for top in entry.top]}
            for entry in delta.logprobs
        ]
        return {
            "index": delta.index,
            "delta" if streamed else "message": message,
            "logprobs": {"content": content} if self._with_logprobs else None,
            "finish_reason": finish_reason,
        }

    def _parts(self, pieces: Sequence[Piece], streamed: bool) -> Json:
        calls: dict[int, Json] = {}
        for piece in pieces:
            if piece.kind in ("name", "arguments") and (self._parallel or piece.call == 0):
                call = calls.setdefault(piece.call, {"function": {"arguments": ""}})
                call["function"][piece.kind] = call["function"].get(piece.kind, "") + piece.text
                if piece.kind == "name":
                    # Nine letters or digits: Mistral's templates accept nothing else back.
                    call |= {"id": "".join(secrets.choice(ID_CHARACTERS) for _ in range(9)), "type": "function"}
                if streamed:
                    call["index"] = piece.call

        content, reasoning = (
            "".join(p.text for p in pieces if p.kind == kind) for kind in ("content", "reasoning")
        )
        parts: Json = {"content": content or (None if calls or reasoning else "")}
        if reasoning:
            parts |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return parts | ({"tool_calls": list(calls.values())} if calls else {})

    def _token(self, token_id: int, logprob: float) -> Json:
        data = self._token_bytes(token_id)
        return {"token": spell(data), "logprob": logprob, "bytes": list(data)}
