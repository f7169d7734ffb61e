"""Failures as an OpenAI client expects them: a status, and an object under "error"."""

import logging
from typing import Any

from starlette.responses import Response

from pipeline.engine.prompts import PromptTooLongError
from pipeline.errors import InputError, PipelineError, RingError

from .encoding import json_response

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(PipelineError):
    """A refused or failed request. `code` is for programs, and `param` names the field at fault."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def invalid(name: str, problem: str) -> ApiError:
    """`problem` continues a sentence that begins with the field's name."""
    return ApiError(400, f"{name} {problem}", "invalid_value", name)


def as_api_error(error: BaseException) -> ApiError:
    """What the client is told of any failure. One that nobody foresaw goes to the log instead."""
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ApiError(400, str(error), "context_length_exceeded")
        case InputError():
            return ApiError(400, str(error), "invalid_value", getattr(error, "param", None))
        case RingError():
            return ApiError(503, str(error), "ring_unavailable")
        case PipelineError():
            return ApiError(500, str(error), "internal_error")
    log.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause", "internal_error")
