"""How fast the drive under --cache-dir reads, with nothing else to do."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.errors import InputError
from pipeline.model.streaming.images import Images, folder_for
from pipeline.params import ContextParams
from pipeline.system.memory import landing

_PIECE_BYTES = 4 << 20
_THREADS = 4
_ROUND_BYTES = _THREADS * _PIECE_BYTES
_WIDE_BYTES = 64 << 20  # more than most processors cache
_MOST_BYTES = 1 << 30


class Drive:
    """Holds a temporary file of noise: about `size` bytes, or 1 GiB if that is less."""

    def __init__(self, params: ContextParams, size: int) -> None:
        folder = folder_for(params)
        self._memory = landing(_WIDE_BYTES)
        self._memory[:] = np.random.default_rng(0).bytes(len(self._memory))
        try:
            self._file = Images(folder, None)
            while self._file.size < min(size, _MOST_BYTES):
                self._file.add(self._memory)
        except OSError as error:
            raise InputError(
                f"cannot time the drive in {folder}: {error.strerror or error}. "
                "Name a folder on a disk with --cache-dir."
            ) from error

    def bytes_per_s(self, wide: bool = False) -> float:
        """Into 16 MiB over and over, which a processor may cache, or if `wide` into 64 MiB."""
        span = _WIDE_BYTES if wide else _ROUND_BYTES

        def read(first: int) -> None:
            for offset in range(first, self._file.size, _ROUND_BYTES):
                self._file.read(offset, self._memory[offset % span :][:_PIECE_BYTES])

        with ThreadPoolExecutor(_THREADS) as threads:
            began = time.perf_counter()
            list(threads.map(read, range(0, _ROUND_BYTES, _PIECE_BYTES)))
            return self._file.size / (time.perf_counter() - began)

    def close(self) -> None:
        self._file.close()
