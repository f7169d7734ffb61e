"""Fetches the images that a chat gives by URL, from the hosts that the server's owner allows."""

import asyncio
import contextlib
import http.client
import socket
from collections.abc import Collection
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from starlette.types import Scope

from pipeline.address import Address, parse_host
from pipeline.errors import InputError
from pipeline.model.vision.decode import MAX_IMAGE_BYTES
from pipeline.options import shown_size

from .admission import CLAIM, Claim
from .models import in_thread
from .protocol import ChatRequest
from .protocol.images import Link, image_parts
from .responses import ApiError

PATIENCE_S = 20.0  # for all the images of a request
MAX_REDIRECTS = 3
_PORTS = {"http": 80, "https": 443}
_PIECE_BYTES = 1 << 18
_HEADERS = {"Accept": "image/*", "User-Agent": "pipeline-run"}


async def fetch_images(scope: Scope, request: ChatRequest) -> None:
    """Put each link's bytes in its place. Nothing is fetched unless all their hosts are allowed."""
    parts = [one for one in image_parts(request.messages) if isinstance(one["image"], Link)]
    allowed, claim = scope["app"].state.settings.allow_image_host, scope[CLAIM]
    urls = dict.fromkeys((part["image"].url for part in parts), b"")
    for url in urls:
        _permitted(url, allowed)
    try:
        async with asyncio.timeout(PATIENCE_S):
            for url in urls:
                urls[url] = await _fetch(url, allowed, claim, sum(map(len, urls.values())))
    except TimeoutError:
        raise _refusal(url, f"did not come within {PATIENCE_S:g} s") from None
    for part in parts:
        part["image"] = urls[part["image"].url]


def _permitted(url: str, allowed: Collection[str]) -> tuple[SplitResult, Address]:
    """The address that is checked here is the one that is dialled."""
    try:
        parts = urlsplit(url)
        usual = _PORTS[parts.scheme]
        address = Address(parse_host(parts.hostname or "").removesuffix("."), parts.port or usual)
    except (ValueError, KeyError, InputError):
        raise _refusal(url, "has no valid http or https URL") from None
    if parts.username is not None:
        raise _refusal(url, "has a user's name in its URL, which is not supported")
    if not (str(address) in allowed or (address.port == usual and address.host in allowed)):
        name = address.host if address.port == usual else address
        raise _refusal(
            url,
            "is on a host that this server does not fetch from. Send the image itself, in base64, "
            f"or have the server's owner add --allow-image-host {name}",
        )
    return parts, address


async def _fetch(url: str, allowed: Collection[str], claim: Claim, held: int) -> bytes:
    """`held` is the size of the request's earlier images."""
    for _ in range(1 + MAX_REDIRECTS):
        parts, address = _permitted(url, allowed)
        download = _Download(parts, address)
        try:
            response = await in_thread(download.begin)
            if response.status in (301, 302, 303, 307, 308) and response.getheader("Location"):
                url = urljoin(url, response.getheader("Location"))
                continue
            if response.status != 200:
                raise _refusal(url, f"cannot be fetched: its host answers {response.status}")
            data = bytearray()
            while len(data) + (response.length or 0) <= MAX_IMAGE_BYTES:
                claim.need("images", held + 2 * (len(data) + _PIECE_BYTES))
                if not (piece := await in_thread(response.read, _PIECE_BYTES)):
                    if response.length:
                        raise _refusal(url, "was cut short on its way")
                    return bytes(data)
                data += piece
            raise _refusal(url, f"is larger than {shown_size(MAX_IMAGE_BYTES)}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise _refusal(url, f"cannot be fetched: {cause}") from None
        finally:
            download.end()
    raise _refusal(url, f"is behind more than {MAX_REDIRECTS} redirects")


class _Download:
    """One GET, with no proxy and no credentials. `end` frees a thread that is still reading."""

    def __init__(self, parts: SplitResult, address: Address) -> None:
        is_secure = parts.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        self._connection = kind(*address, timeout=PATIENCE_S)
        self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._socket: socket.socket | None = None
        self._has_ended = False

    def begin(self) -> http.client.HTTPResponse:
        self._connection.connect()
        self._socket = self._connection.sock
        if self._has_ended:
            self.end()
        target = quote(self._target, safe="%/?:@!$&'()*+,;=[]~")
        self._connection.request("GET", target, headers=_HEADERS)
        return self._connection.getresponse()

    def end(self) -> None:
        self._has_ended = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()


def _refusal(url: str, problem: str) -> ApiError:
    return ApiError(400, f"the image at {url!r:.200} {problem}", "invalid_image", "messages")
