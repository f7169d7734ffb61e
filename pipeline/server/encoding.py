"""JSON on its way out. It is all ASCII, so no text can break a line or an event in two."""

import json
from collections.abc import Mapping

from starlette.responses import Response

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def event(value: object) -> bytes:
    """One server-sent event."""
    return f"data: {_encode(value)}\n\n".encode()
