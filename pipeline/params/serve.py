"""The options of the HTTP server, and of its presets."""

import os
import re
from dataclasses import dataclass
from typing import Any, Self

from pipeline.address import Address, parse_address, parse_host
from pipeline.errors import InputError
from pipeline.options import Params, conflict, integer, number, option, path, size, switch

KEY_VARIABLE = "PIPELINE_API_KEY"


def _address(value: Any) -> Address:
    """The server's address. Unlike a rank's, its port may be 0."""
    text = str(value).strip()
    if re.fullmatch(r":?[0-9]+", text):
        text = f"127.0.0.1:{text.lstrip(':')}"
    if text.endswith(":0"):
        return parse_address(text[:-1] + "1")._replace(port=0)
    return parse_address(text)


def _key(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise InputError("a key is one or more printable ASCII characters, with no spaces")
    return value


def _keys(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_key, value if isinstance(value, list | tuple) else [value])))


def _each(value: Any) -> list[str]:
    words = [value] if isinstance(value, str) else value
    return [part.strip() for word in words for part in word.split(",")]


def _origins(value: Any) -> tuple[str, ...]:
    origins = tuple(text.lower().removesuffix("/") for text in _each(value))
    for origin in origins:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
            raise InputError(f"{origin!r} is not an origin such as https://chat.example:3000")
    return origins


def _hosts(value: Any) -> tuple[str, ...]:
    return tuple(parse_host(text).removesuffix(".") for text in _each(value))


def _image_hosts(value: Any) -> tuple[str, ...]:
    """A host alone stands for the usual ports of HTTP and HTTPS."""

    def one(text: str) -> str:
        if "/" in text or "*" in text:
            raise InputError(f"{text!r} is not a host such as images.example or 10.0.0.5:8000")
        if re.search(r"^[^:]*:[^:]*$|\]:", text):
            host, port = parse_address(text)
            return str(Address(host.removesuffix("."), port))
        return parse_host(text.strip("[]")).removesuffix(".")

    return tuple(map(one, _each(value)))


# fmt: off
@dataclass(frozen=True, kw_only=True, repr=False)  # which would show the key
class ServeParams(Params):
    """Where the server listens, whom it admits, and the limits on requests."""

    serve: Address | None = option(  # noqa: RUF009
        None, _address, "[HOST:]PORT",
        "serve the APIs and a dashboard, on 127.0.0.1 unless HOST is given", "server")
    host: str | None = option(
        None, str, "HOST", "serve on this host, as --serve does (default: 127.0.0.1)", "server")
    port: int | None = option(
        None, integer(0, 65535), "PORT", "serve on this port (default: 8080)", "server")
    api_key: tuple[str, ...] = option(
        (), _keys, "KEY", f"a user's key; may be repeated (default: ${KEY_VARIABLE})",
        "server", repeats=True)
    no_api_key: bool = option(
        False, switch, "", "serve anyone who can reach the port, even off loopback", "server")
    allow_origin: tuple[str, ...] = option(
        (), _origins, "ORIGIN", "a site whose pages may call the API; may be repeated", "server",
        repeats=True)
    allow_host: tuple[str, ...] = option(
        (), _hosts, "NAME", "another name of a server that has no key; may be repeated", "server",
        repeats=True)
    allow_image_host: tuple[str, ...] = option(
        (), _image_hosts, "HOST[:PORT]",
        "a host from which images are fetched for clients; may be repeated", "server", repeats=True)
    max_body: int = option("32MiB", size, "SIZE", "the largest body of a request", "server")
    max_queue: int = option(
        256, integer(1, 1 << 16), "N", "replies that may be open at once, running or waiting",
        "server")
    keep_alive: float = option(
        5, number(0.01, 3600), "S", "the longest silence in a stream", "server")
    session_dir: str | None = option(
        None, path, "DIR", "the folder of the sessions that /v1/sessions saves and restores",
        "server")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key and self.no_api_key:
            raise conflict("api_key", "no_api_key")

    @classmethod
    def with_environment(cls, **options: Any) -> Self:
        """The keys are the environment's, between spaces, unless an option settles it."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if key and "api_key" not in options and not options.get("no_api_key"):
            try:
                options["api_key"] = _keys(key.split())
            except InputError as error:
                raise InputError(f"${KEY_VARIABLE}: {error}") from None
        return cls.of(**options)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class PresetParams(Params):
    """Which models a server offers, and what a request for an unknown one gets."""

    models_preset: str | None = option(
        None, path, "FILE|DIR", "INI files that name the models which a request may ask for",
        "presets")
    model_fallback: bool = option(
        False, switch, "", "answer a request for an unknown model with the current one", "presets")
    serve_pulled: bool = option(
        False, switch, "", "offer the pulled models beside -m's and the presets'",
        "presets")
    allow_pull: bool = option(
        False, switch, "", "let clients have any hub id downloaded, by asking for it", "presets")
    unload_after: float | None = option(
        None, number(0.1, 1e9), "S", "free the model on every rank after S seconds with no request",
        "presets")
# fmt: on
