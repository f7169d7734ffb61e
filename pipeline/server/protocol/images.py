"""An image in a request: its bytes in base64, or a link to it. A path is never read."""

import binascii
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.model.vision.decode import MAX_IMAGE_BYTES
from pipeline.options import shown_size

from .validation import FieldError

MAX_IMAGES = 100  # in a request
_MAX_URL = 8192
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_STANDARD = bytes.maketrans(b"-_", b"+/")


class Link(NamedTuple):
    """An image that is yet to be fetched."""

    url: str


def read_image(url: str) -> bytes | Link:
    """Raises FieldError."""
    if url[:8].lower().startswith(("http://", "https://")):
        if len(url) > _MAX_URL:
            raise FieldError(f"is a URL of more than {_MAX_URL} characters", "invalid_image")
        return Link(url)
    if not (start := _DATA_URL.match(url)):
        raise FieldError(
            "must be an image in base64, as data:image/png;base64,..., or an http or https URL. "
            "The server reads no files",
            "invalid_image",
        )
    if (len(url) - start.end()) // 4 * 3 > MAX_IMAGE_BYTES + 2:
        raise FieldError(f"is larger than {shown_size(MAX_IMAGE_BYTES)}", "invalid_image")
    try:
        text = url[start.end() :].encode("ascii").translate(_STANDARD, b" \r\n")
        data = binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise FieldError("is not valid base64", "invalid_image") from None
    if not data:
        raise FieldError("is an empty image", "invalid_image")
    return data


def image_parts(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Only a message with images has a list of parts as its content."""
    for message in messages:
        if isinstance(content := message["content"], list):
            yield from (part for part in content if part["type"] == "image")
