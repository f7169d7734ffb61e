"""Images in a chat's messages, on their way through its template.

Until the template has run, an image is a mark in its message's text that no client can guess. So
whatever joins or reorders messages needs to know nothing of images.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from pipeline.errors import InputError

from .chat_template import Message, Messages

_GIVEN, _WRITTEN = secrets.token_hex(16), secrets.token_hex(16)
_GIVEN_MARK, _WRITTEN_MARK = (re.compile(rf"{one}([0-9]+)\.") for one in (_GIVEN, _WRITTEN))


class ImageError(InputError):
    """An image that cannot be used, or one for a model that takes none."""


class ImageMarks(NamedTuple):
    """What a model's template writes for an image."""

    marker: str  # all of it
    placeholder: str  # the part that the image's own text replaces


def has_images(message: Message) -> bool:
    return _GIVEN in message["content"]


def with_marks(messages: Messages) -> tuple[Messages, list[Any]]:
    """Messages whose contents are text, and their images. Those under `images` come first."""
    images: list[Any] = []

    def marked(index: int, message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        content, listed = message.get("content"), message.get("images") or []
        if isinstance(content, str) and listed:
            content = [{"type": "text", "text": content}]
        if not isinstance(content, list | tuple):
            return message
        if not isinstance(listed, list | tuple):
            raise InputError(f"the 'images' of chat message {index} must be a list")
        pieces, joint = [], ""
        for part in *({"type": "image", "image": one} for one in listed), *content:
            match part:
                case {"type": "text", "text": str(text)}:
                    pieces.append(joint + text)
                    joint = "\n"
                case {"type": "image", "image": image} if message.get("role") != "assistant":
                    pieces.append(f"{_GIVEN}{len(images)}.")
                    images.append(image)
                    joint = ""
                case {"type": "image", "image": _}:
                    raise InputError(f"chat message {index} is the assistant's, and has an image")
                case _:
                    raise InputError(
                        f"each part of chat message {index} must be "
                        "{'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
                    )
        rest = {key: value for key, value in message.items() if key != "images"}
        return rest | {"content": "".join(pieces)}

    if isinstance(messages, str) or not isinstance(messages, Sequence):
        return messages, images
    return list(map(marked, count(), messages)), images


def render_with_parts(
    render: Callable[[list[Message]], str],
    chat: list[Message],
    in_parts: Callable[[Message], bool],
    marks: ImageMarks | None,
) -> str:
    """The template gets some messages as lists of parts, and writes their images' markers."""
    numbers: list[str] = []

    def parts(message: Message) -> Message:
        content: list[dict[str, str]] = []
        pieces = _GIVEN_MARK.split(message["content"])
        for index, piece in enumerate(pieces):
            if index % 2:
                numbers.append(piece)
                content.append({"type": "image"})
            elif piece or len(pieces) == 1:
                content.append({"type": "text", "text": piece})
        return message | {"content": content}

    text = render([parts(one) if in_parts(one) else one for one in chat])
    if not marks:
        return text
    # With more placeholders than images, a message holds one, and the chat is rendered again.
    if numbers and len(between := text.split(marks.placeholder)) == len(numbers) + 1:
        written = (f"{_WRITTEN}{number}." for number in numbers)
        text = between[0] + "".join(map(str.__add__, written, between[1:]))
    before, _, after = marks.marker.partition(marks.placeholder)
    return _GIVEN_MARK.sub(lambda found: f"{before}{_WRITTEN}{found[1]}.{after}", text)


def placed(
    text: str, images: list[Any], placeholder: str
) -> tuple[str, tuple[tuple[int, Any], ...]]:
    """The rendered text with a placeholder for each image, and each image with its offset there."""
    pieces = _WRITTEN_MARK.split(text)
    texts, numbers = pieces[::2], list(map(int, pieces[1::2]))
    if sorted(numbers) != list(range(len(images))):
        raise ImageError("the model's chat template does not write each of this chat's images once")
    offsets, at = [], 0
    for before in texts[:-1]:
        offsets.append(at := at + len(before))
        at += len(placeholder)
    return placeholder.join(texts), tuple(zip(offsets, [images[n] for n in numbers], strict=True))
