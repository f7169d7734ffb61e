"""The public `encode` and `decode`: any datatype on an array, with no ring and no socket."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.options import integer
from pipeline.params import MAX_CONTEXT, CommParams

from . import calibration as files
from . import payloads
from .datatypes import AUTO, Datatype, resolve
from .payloads import MAX_VALUES, Floats, Place

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def encode(
    x: Any,
    datatype: str,
    *,
    sparse_percentage: float = 50,
    layer: int | None = None,
    start: int = 0,
    calibration: Paths = (),
) -> bytes:
    """The payload that a link would carry for the finite floats `[rows, width]`.

    A plugin is told `layer`, and that the positions count from `start`. `calibration` is as
    --comm-calibration.
    """
    values = np.asarray(x)
    if values.dtype.kind != "f" or values.ndim != 2:
        raise InputError(f"encode takes floats [rows, width], not {values.dtype} {values.shape}")
    _check_shape(*values.shape)
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32)
    if not np.isfinite(values).all():
        raise InputError("encode takes only values that are finite in float32")
    comm = CommParams(sparse_percentage=sparse_percentage)
    return payloads.encode(_one(datatype, calibration), values, comm, _place(layer, start))[0]


def decode(
    payload: bytes | bytearray | memoryview,
    datatype: str,
    rows: int,
    width: int,
    *,
    layer: int | None = None,
    start: int = 0,
    calibration: Paths = (),
) -> Floats:
    """The reverse of `encode`, as float32. A payload that does not fit raises WireError."""
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise InputError(f"decode takes bytes, not {type(payload).__name__}")
    shape, place = _check_shape(rows, width), _place(layer, start)
    return payloads.decode(_one(datatype, calibration), bytes(payload), 0, *shape, place)


def _one(datatype: str, calibration: Paths) -> Datatype:
    files.load([calibration] if isinstance(calibration, str | os.PathLike) else calibration)
    if not isinstance(datatype, str) or "/" in datatype or resolve(datatype).name == AUTO:
        raise InputError(f"{datatype!r:.80} is not one fixed datatype, such as rot4")
    return resolve(datatype)


def _place(layer: int | None, start: int) -> Place:
    return Place(layer, integer(0, MAX_CONTEXT)(start))


def _check_shape(rows: int, width: int) -> tuple[int, int]:
    if not all(isinstance(size, int | np.integer) and size > 0 for size in (rows, width)):
        raise InputError(f"{rows!r} rows of {width!r} values is not a shape with something in it")
    if int(rows) * int(width) > MAX_VALUES:
        raise InputError(f"one call takes {MAX_VALUES} values; give the rows in parts")
    return int(rows), int(width)
