"""Text as people save it and as terminals show it."""

import codecs
import re
import sys

from pipeline.errors import InputError

MAX_FILE_BYTES = 64 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's mark, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str) -> str:
    """A file, or standard input for `-`, less one final newline, as llama.cpp reads it."""
    try:
        with open(0 if path == "-" else path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark")
    return re.sub("\r\n?", "\n", text).removesuffix("\n")


def show(text: str) -> None:
    """Write a model's text. On a terminal, control characters are shown rather than obeyed."""
    if sys.stdout.isatty():
        text = re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    print(text, end="", flush=True)
