"""The public `encode` and `decode`: any datatype on an array, with no ring and no socket."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.options import integer
from pipeline.params import MAX_CONTEXT, CommParams

from . import calibration as files
from . import payloads
from .datatypes import AUTO, SHAPED, Datatype, resolve
from .payloads import MAX_VALUES, Floats, Place
from .statistics import fit, read

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_read = lru_cache(8)(read)  # a plugin gives the same bytes for every row


def encode(
    x: Any,
    datatype: str,
    *,
    sparse_percentage: float = 50,
    layer: int | None = None,
    start: int = 0,
    calibration: Paths = (),
    statistics: bytes | None = None,
) -> bytes:
    """The payload that a link would carry for the finite floats `[rows, width]`.

    A plugin is told `layer`, and that the positions count from `start`. `calibration` is as
    --comm-calibration. `shaped` needs the `statistics` that `fit_statistics` gives.
    """
    values = _rows(x)
    comm = CommParams(sparse_percentage=sparse_percentage)
    one = _one(datatype, calibration)
    return payloads.encode(
        one, values, comm, _place(one, layer, start, statistics, values.shape[1])
    )[0]


def decode(
    payload: bytes | bytearray | memoryview,
    datatype: str,
    rows: int,
    width: int,
    *,
    layer: int | None = None,
    start: int = 0,
    calibration: Paths = (),
    statistics: bytes | None = None,
) -> Floats:
    """The reverse of `encode`, as float32. A payload that does not fit raises WireError."""
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise InputError(f"decode takes bytes, not {type(payload).__name__}")
    shape, one = _check_shape(rows, width), _one(datatype, calibration)
    place = _place(one, layer, start, statistics, shape[1])
    return payloads.decode(one, bytes(payload), 0, *shape, place)


def fit_statistics(x: Any) -> bytes:
    """What `shaped` needs to know of rows like these, which a ring works out for itself."""
    return fit(_rows(x))


def _rows(x: Any) -> Floats:
    values = np.asarray(x)
    if values.dtype.kind != "f" or values.ndim != 2:
        raise InputError(f"rows must be floats [rows, width], not {values.dtype} {values.shape}")
    _check_shape(*values.shape)
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32)
    if not np.isfinite(values).all():
        raise InputError("every value must be finite in float32")
    return values


def _one(datatype: str, calibration: Paths) -> Datatype:
    files.load([calibration] if isinstance(calibration, str | os.PathLike) else calibration)
    if not isinstance(datatype, str) or "/" in datatype or resolve(datatype).name == AUTO:
        raise InputError(f"{datatype!r:.80} is not one fixed datatype, such as rot4")
    return resolve(datatype)


def _place(
    datatype: Datatype, layer: int | None, start: int, statistics: bytes | None, width: int
) -> Place:
    place = Place(layer, integer(0, MAX_CONTEXT)(start))
    if datatype.name != SHAPED:
        return place
    if not isinstance(statistics, bytes):
        raise InputError("shaped needs statistics=fit_statistics(rows), for rows like these")
    return place._replace(statistics=_read(statistics, width))


def _check_shape(rows: int, width: int) -> tuple[int, int]:
    if not all(isinstance(size, int | np.integer) and size > 0 for size in (rows, width)):
        raise InputError(f"{rows!r} rows of {width!r} values is not a shape with something in it")
    if int(rows) * int(width) > MAX_VALUES:
        raise InputError(f"one call takes {MAX_VALUES} values; give the rows in parts")
    return int(rows), int(width)
