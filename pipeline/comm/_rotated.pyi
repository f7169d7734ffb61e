import numpy as np
from numpy.typing import NDArray

# An int is the index of the row that failed. `portable` leaves AVX2 unused. With `statistics`,
# which is a Statistics' `arrays`, the rows are shaped ones.
def encode(
    tables: bytes,
    x: NDArray[np.float32],
    width: int,
    row_bytes: int,
    portable: bool = False,
    statistics: bytes = ...,
    /,
) -> bytes | int: ...
def decode(
    tables: bytes,
    payload: memoryview,
    x: NDArray[np.float32],
    width: int,
    row_bytes: int,
    portable: bool = False,
    statistics: bytes = ...,
    /,
) -> int | None: ...
