"""The options of the HTTP server."""

from dataclasses import dataclass

from ..options import Params, option


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ServeParams(Params):
    serve: str | None = option(
        None, str, "[HOST:]PORT", "serve the OpenAI API and a dashboard", "server")
# fmt: on
