import numpy as np
from numpy.typing import NDArray

# Each fills its third argument, and returns None, or else the index of the row that failed.
def encode(
    tables: NDArray[np.uint8],
    x: NDArray[np.float32],
    payload: bytearray,
    width: int,
    row_bytes: int,
    portable: bool = False,
    /,
) -> int | None: ...
def decode(
    tables: NDArray[np.uint8],
    payload: memoryview,
    x: NDArray[np.float32],
    width: int,
    row_bytes: int,
    portable: bool = False,
    /,
) -> int | None: ...
