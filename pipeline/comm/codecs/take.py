"""Reading items from a payload, once its size is known to fit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import WireError


def take(payload: memoryview, dtype: str, count: int) -> tuple[NDArray[Any], memoryview]:
    """The first `count` items of a payload, and the rest of it."""
    size = count * np.dtype(dtype).itemsize
    if len(payload) < size:
        raise WireError(f"the payload is cut off: {len(payload)} bytes where {size} are needed")
    return np.frombuffer(payload, dtype, count), payload[size:]


def take_all(payload: memoryview, dtype: str, count: int) -> NDArray[Any]:
    items, rest = take(payload, dtype, count)
    if rest:
        raise WireError(f"the payload has {len(rest)} bytes more than its shape needs")
    return items
