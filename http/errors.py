"""Errors in OpenAI's shape or Anthropic's, and the status that each of the engine's errors gets."""

import logging
from collections.abc import Mapping
from typing import Any

import attrs
from werkzeug.exceptions import HTTPException

import creche

log = logging.getLogger(__name__)

RETRY_SOON = {"Retry-After": "1"}
NO_RETRY = {"x-should-retry": "false"}  # OpenAI's SDKs would otherwise send a 5xx again
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@attrs.frozen
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = attrs.Factory(dict)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        error = {"type": kind, "message": self.message, "details": {"error_code": self.code}}
        return {"type": "error", "error": error}


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case creche.InvalidRequestError():
            return ApiError(400, str(error), error.param, error.code)
        case creche.OverShareError():
            return ApiError(429, str(error), code="over_share", headers=RETRY_SOON)
        case creche.OverloadedError():
            return ApiError(503, str(error), code="overloaded", headers=RETRY_SOON)
        case creche.EngineStoppedError():
            # A failure's cause is for the operator, and may name the server's files.
            message = "the engine has failed; see the server's log" if error.__cause__ else str(error)
            return ApiError(503, message, code="stopped", headers=RETRY_SOON)
        case creche.DeadlineError():
            return ApiError(504, str(error), code="timeout")
        case creche.GenerationError():
            return ApiError(500, str(error), code="generation_failed", headers=NO_RETRY)
        case creche.AbortedError():
            return ApiError(503, str(error), code="aborted", headers=NO_RETRY)
        case HTTPException():
            allow = {name: value for name, value in error.get_headers() if name == "Allow"}
            return ApiError(error.code or 500, error.description or error.name, headers=allow)
    log.error("a handler failed", exc_info=error)
    return ApiError(500, "internal error; see the server's log")
