"""The page at /. Its files hold no secret, so they need no API key; the page asks for that."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style")),
    "img-src 'self' data:",
    "connect-src 'self' http:",  # a standby, which may join long after the page has loaded
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # so that no string can become markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter()
    for file in files(__name__).iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
            page = Response(file.read_bytes(), media_type=kind, headers=_HEADERS)
            routes.add_route(path, page, methods=["GET", "HEAD"])  # type: ignore[arg-type]
    return routes
