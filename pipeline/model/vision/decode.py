"""From the bytes of a JPEG, PNG, WebP or GIF file to an upright RGB picture.

A file is handed to its own format's plugin, so that none of Pillow's other decoders ever sees it.
"""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from pipeline.errors import InputError

MAX_IMAGE_BYTES = 32 << 20
MAX_PIXELS = 1 << 26
MAX_ASPECT = 200
_MAX_SCANS = 100  # of a progressive JPEG, each a pass over the picture. Encoders write about ten
_MAX_READS = 1 << 17  # a few for each marker or chunk, of which a sound file has some thousands

ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# By where a file says so and how: the formats that people are likely to try.
_OTHER_FORMATS = {
    "HEIC": (4, (b"ftyphei", b"ftypmif1")),
    "AVIF": (4, (b"ftypavi",)),
    "TIFF": (0, (b"II*\0", b"MM\0*")),
    "BMP": (0, (b"BM",)),
    "PDF": (0, (b"%PDF",)),
    "SVG": (0, (b"<svg",)),
}


class Size(NamedTuple):
    """In pixels, in Pillow's order."""

    width: int
    height: int


class _File(io.BytesIO):
    """Refuses a file of countless small parts, for each of which Pillow would keep an object."""

    reads_left = _MAX_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise InputError("The image's file is in too many parts. Save it anew.")
        return super().read(size)


class _Checked(ImageFile.ImageFile):
    """Checks the size as a plugin sets it, since an animation's next step is to fill a canvas."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_size" and any(value):
            _check_size(*value)
        super().__setattr__(name, value)


class _Png(_Checked, PngImagePlugin.PngImageFile):
    pass


class _Gif(_Checked, GifImagePlugin.GifImageFile):
    pass


def measure(data: bytes) -> Size:
    """The size of the picture that `decode` would give. No pixel is decoded.

    Refuses a file that is past a limit, is cut off, or has a damaged header or a wrong checksum.
    """
    kind = _format(data)
    with _damage_explained(kind):
        image = _open(data, kind)
        size = Size(*image.size[:: -1 if _orientation(image, data) > 4 else 1])
        _check_whole(image, data, kind)
    return size


def decode(data: bytes) -> Image.Image:
    """The first frame, with anything transparent on white. For bytes that `measure` has taken."""
    kind = _format(data)
    with _damage_explained(kind):
        image = _open(data, kind)
        turn = _UPRIGHT.get(_orientation(image, data))
        image.load()
        picture = _as_rgb(image)
    return picture if turn is None else picture.transpose(turn)


def _format(data: bytes) -> str:
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(
            f"The image has {len(data):,} bytes, and the limit is {MAX_IMAGE_BYTES:,}. "
            "Make it smaller."
        )
    if data.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return "WebP"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "GIF"
    others = (name for name, (at, marks) in _OTHER_FORMATS.items() if data.startswith(marks, at))
    found = next(others, "in no known format" if data else "empty")
    raise InputError(f"The image is {found}. Give a JPEG, PNG, WebP or GIF file.")


def _open(data: bytes, kind: str) -> ImageFile.ImageFile:
    if kind == "WebP":  # whose plugin sets memory aside as it opens the file
        _check_size(*_webp_size(data))
        if len(data) < 8 + int.from_bytes(data[4:8], "little"):
            raise EOFError
    plugins: dict[str, Callable[[io.BytesIO], ImageFile.ImageFile]] = {
        "JPEG": JpegImagePlugin.JpegImageFile,
        "PNG": _Png,
        "WebP": WebPImagePlugin.WebPImageFile,
        "GIF": _Gif,
    }
    image = plugins[kind](_File(data))
    _check_size(*image.size)
    return image


def _webp_size(data: bytes) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"The image has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}. "
            "Make it smaller."
        )
    if not width * height or max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(
            f"The image has {width} x {height} pixels, but one side may be at most {MAX_ASPECT} "
            "times the other."
        )


def _check_whole(image: ImageFile.ImageFile, data: bytes, kind: str) -> None:
    """For an image that has just been opened, and cannot be loaded afterwards."""
    if kind == "PNG":
        image.verify()
    elif kind == "JPEG":
        assert image.fp
        start = image.fp.tell()  # of the first scan, so past any thumbnail
        if (end := data.find(b"\xff\xd9", start)) < 0:
            raise EOFError
        if data.count(b"\xff\xda", start, end) >= _MAX_SCANS:
            raise InputError(f"The JPEG image has more than {_MAX_SCANS} scans. Save it anew.")
    elif kind == "GIF":
        at = image.tile[0].offset
        while at < len(data) and data[at]:  # each block starts with its length, and the last is 0
            at += 1 + data[at]
        if at >= len(data):
            raise EOFError


def _orientation(image: Image.Image, data: bytes) -> int:
    """EXIF's, or 1 where that is absent or unreadable, as in a picture viewer."""
    with suppress(Exception):
        if isinstance(image, _Png):  # whose own method would decode the picture
            image = Image.Image()
            image.info = _png_metadata(data)
        if (value := image.getexif().get(ORIENTATION)) in _UPRIGHT:
            return int(value)
    return 1


def _png_metadata(data: bytes) -> dict[Any, Any]:
    """Some programs write it after the pixels."""
    stream = PngImagePlugin.PngStream(file := _File(data))
    file.seek(8)
    while (chunk := stream.read())[0] != b"IEND":
        if chunk[0] in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            stream.call(*chunk)
        file.seek(chunk[1] + chunk[2] + 4)
    return stream.im_info


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        values, clear = np.asarray(image), image.info.get("transparency")
        grey = (values >> 8).astype(np.uint8)
        if clear is not None:
            grey[values == clear] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _damage_explained(kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"The image has more than {MAX_PIXELS:,} pixels.") from error
    except Exception as error:  # the plugins raise whatever their parsing runs into
        is_cut = isinstance(error, EOFError) or "truncated" in str(error).lower()
        why = "cut off" if is_cut else f"damaged ({error!s:.80})"
        raise InputError(f"The {kind} image is {why}.") from error
