"""From a line of the input to its row."""

import msgspec
import trio

from creche.batch.client import Client, Reply
from creche.batch.lines import NULL, BadLineError, Line, Request, request_of
from creche.batch.origin import Origin
from creche.batch.rows import Error, Response, Row, id_prefix
from creche.http.errors import ApiError, api_error
from creche.http.transport.encoding import encode

# Lines that found the engine full retry one at a time, this far apart, so that they take little from it.
RETRY_INTERVAL_S = 0.01


class Answerer:
    def __init__(self, client: Client, origin: Origin, seed: int) -> None:
        self._client = client
        self._id_prefix = id_prefix(origin)
        self._seed = seed
        self._retrying = trio.Lock()

    async def row_for(self, line: Line) -> Row:
        row = Row(f"{self._id_prefix}{line.number}", NULL, line.number, response=None, error=None)
        try:
            fields = line.fields()
            row.custom_id = fields.get("custom_id", NULL)
            request = request_of(fields, self._client.takes_seed, line.seed(self._seed, row.custom_id))
        except BadLineError as error:
            row.error = Error(error.code, f"line {line.number}: {error}")
            return row
        reply = await self._reply_to(request)
        request_id = reply.headers.get(b"x-request-id", b"").decode() or row.id
        row.response = Response(reply.status, request_id, msgspec.Raw(reply.body))
        if reply.status >= 400:
            refusal = msgspec.json.decode(reply.body)["error"]  # in OpenAI's shape or in Anthropic's
            row.error = Error(
                refusal.get("code") or refusal["type"], f"line {line.number}: {refusal['message']}"
            )
        return row

    async def _reply_to(self, request: Request) -> Reply:
        try:
            while (reply := await self._client.post(request)).says_try_again:
                async with self._retrying:
                    await trio.sleep(RETRY_INTERVAL_S)
        except Exception as error:  # the reply had begun, so the app could not turn the error into a status
            return _refusal(api_error(error))
        if reply.headers.get(b"content-type") != b"application/json":
            return _refusal(ApiError(400, "a row can hold only a reply in JSON: ask for that"))
        return reply


def _refusal(error: ApiError) -> Reply:
    return Reply(error.status, body=bytearray(encode(error.body())))
