"""What typed messages are built from: a base class, bounded values, and the functions that check.

The bounds in a field's annotation are checked when a peer's message is read, not when one is made.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
import numpy as np
from msgspec import Meta

from pipeline.errors import WireError

_MAX_CHARACTERS = 2000
_NO_CONTROLS = r"\A[^\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]*\Z"

Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, lt=1e20)]  # so never a NaN or an infinity
Positive = Annotated[float, Meta(gt=1e-12, lt=1e20)]
# A Name that is long or holds a control character is refused. A Text is made short and printable.
Name = Annotated[str, Meta(max_length=_MAX_CHARACTERS, pattern=_NO_CONTROLS)]
Text = Annotated[str, Meta(title="text")]

Kind = TypeVar("Kind")


class Body(msgspec.Struct):
    """The fields of one kind of message, which travel as its `meta`.

    A subclass checks in `__post_init__` what an annotation cannot say, and raises WireError.
    """

    def __post_init__(self) -> None:
        for name in _text_fields(type(self)):
            setattr(self, name, printable(getattr(self, name)))


@cache
def _text_fields(kind: type) -> list[str]:
    hints = get_type_hints(kind, include_extras=True)
    return [name for name, hint in hints.items() if hint == Text]


def printable(text: str) -> str:
    """A peer's words, short and safe to print."""
    return "".join(c if c.isprintable() else " " for c in text[:_MAX_CHARACTERS])


def read(values: object, kind: type[Kind]) -> Kind:
    """Plain values from a peer as a `kind`. Raises WireError, which names the field at fault."""
    try:
        return msgspec.convert(values, kind, builtin_types=(bytes,), dec_hook=_to_range)
    except msgspec.ValidationError as error:
        raise _malformed(kind, error) from None


def decode(data: bytes | bytearray | msgspec.Raw, kind: type[Kind]) -> Kind:
    """As `read`, from msgpack. A list's length is checked before the list is made."""
    try:
        decoded: Kind = _decoder(kind).decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _malformed(kind, error) from None
    return decoded


def _malformed(kind: type, error: Exception) -> WireError:
    text = str(error)  # which may quote a peer's value, and ends with the field's path
    short = text if len(text) <= 500 else f"{text[:400]} ... {text[-95:]}"
    return WireError(f"bad {getattr(kind, '__name__', 'message')}: {printable(short)}")


def _to_range(kind: type, pair: object) -> range:
    """A range travels as its first and its end."""
    return range(*msgspec.convert(pair, tuple[Count, Count]))


def _to_plain(value: Any) -> Any:
    if isinstance(value, range):
        return value.start, value.stop
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


_decoder: Callable[..., Any] = cache(msgspec.msgpack.Decoder)
encode = msgspec.msgpack.Encoder(enc_hook=_to_plain).encode
