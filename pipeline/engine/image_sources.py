"""An image as a program may give it, which is bytes, a path or Pillow's, as a file's bytes."""

import io
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from pipeline.errors import InputError
from pipeline.model.vision.decode import MAX_IMAGE_BYTES, ORIENTATION
from pipeline.options import shown_size


def image_bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        return _read(os.fspath(image))
    if not hasattr(image, "getbands"):
        raise InputError(f"an image is a path, bytes or a PIL image, not {type(image).__name__}")
    try:  # A PNG keeps every pixel, and the rotation of a photo that has only been opened.
        exif = Image.Exif()  # without the other tags, which Pillow may fail to write
        exif[ORIENTATION] = image.getexif().get(ORIENTATION, 1)
        if image.mode in ("CMYK", "YCbCr", "HSV", "F", "RGBX"):
            image = image.convert("RGB")
        image.save(file := io.BytesIO(), "PNG", exif=exif, compress_level=1)
    except Exception as error:
        is_closed = isinstance(error, AssertionError)  # which is all that Pillow says of that
        why = "its file was closed before it was loaded" if is_closed else str(error) or repr(error)
        raise InputError(f"the PIL image cannot be read: {why}") from None
    return file.getvalue()


def _read(name: str) -> bytes:
    if name.startswith(("http://", "https://", "data:")):
        raise InputError(f"the image {name!r:.80} is a URL; give its path or its bytes")
    try:
        if not stat.S_ISREG((path := Path(name).expanduser()).stat().st_mode):
            raise InputError(f"the image {name} is not a plain file")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"the image {name} is larger than {shown_size(MAX_IMAGE_BYTES)}")
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"the image {name:.200} cannot be read: {cause}") from None


def with_image_bytes(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    def part(one: Any) -> Any:
        is_image = isinstance(one, Mapping) and one.get("type") == "image" and "image" in one
        return {**one, "image": image_bytes(one["image"])} if is_image else one

    def message(one: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(one.get("images"), list | tuple):
            one = {**one, "images": list(map(image_bytes, one["images"]))}
        if isinstance(one.get("content"), list | tuple):
            one = {**one, "content": list(map(part, one["content"]))}
        return one

    return list(map(message, messages))


def with_images(prompt: Any, images: Any, raw: bool) -> Any:
    """The prompt as a chat, whose last message of the user's has these images before its text."""
    if images is None or (isinstance(images, list | tuple) and not images):
        return prompt
    if not isinstance(images, list | tuple):
        raise InputError("images must be a list of paths, bytes or PIL images")
    if raw:
        raise InputError("images need the chat template, so their prompt cannot be raw")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(chat, Sequence) and chat and isinstance(last := chat[-1], Mapping)):
        raise InputError("images go with text or with chat messages, and not with token ids")
    if last.get("role") != "user":
        raise InputError("images go with the last message, which must be the user's")
    return [*chat[:-1], {**last, "images": [*(last.get("images") or ()), *images]}]
