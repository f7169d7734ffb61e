"""How a streamed layer gets into its slot: from its image if it has one, else from the model."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

from pipeline.kernels.interface import Matrix, Ops, StoredMatrix
from pipeline.kernels.interface.base import Memory
from pipeline.model.files.direct import DirectReader
from pipeline.params import ContextParams

from .images import Images, folder_for

log = logging.getLogger(__name__)

# The system cuts so large a read into many requests, so two threads keep a drive's queue full.
_PIECE_BYTES = 8 << 20
_THREADS = 2
_MODEL_THREADS = 4  # each has a buffer, and repacks what it has read


class Streamed(NamedTuple):
    """The part of a layer that is not resident."""

    layer: int
    slot: Memory  # only where it may be read from an image
    size: int  # of the slot's first part, which its matrices fill
    matrices: list[tuple[StoredMatrix, Matrix]]


class Read(Protocol):
    def wait(self) -> None:
        """Returns once the slot holds the layer, or raises."""

    def cancel(self) -> None:
        """Returns once nothing writes to the slot."""


class _ImageRead(NamedTuple):
    pieces: list[Future[None]]

    def wait(self) -> None:
        for piece in self.pieces:
            piece.result()

    def cancel(self) -> None:
        wait([piece for piece in self.pieces if not piece.cancel()])


class Reading(NamedTuple):
    part: Streamed
    read: Read
    due: float  # --disk-rate allows its end no sooner


class Reads:
    """Belongs to the computing thread. Reads run in the order in which they were started."""

    def __init__(self, ops: Ops, params: ContextParams) -> None:
        self.bytes = 0
        self._ops, self._params = ops, params
        self._model: DirectReader | None = None
        self._images: Images | None = None
        self._offsets: dict[int, int] = {}  # of the images, by layer
        self._threads = ThreadPoolExecutor(_THREADS, "read layers")
        self._free_at = 0.0

    @property
    def image_bytes(self) -> int:
        return self._images.size if self._images and self._offsets else 0

    def make_images(self, parts: list[Streamed], check: Callable[[], None]) -> None:
        """Of as many as there is room for. This overwrites their slots."""
        folder = folder_for(self._params)
        try:
            self._images = Images(folder, self._params.cache_limit)
            for part in parts:
                check()
                self._from_model(part).wait()
                self._offsets[part.layer] = self._images.add(part.slot[: part.size])
        except OSError as error:
            log.warning(
                "%d of %d streamed layers are repacked at each read, which is slower, since their "
                "images cannot be kept in %s: %s. --cache-dir names another place.",
                *(len(parts) - len(self._offsets), len(parts), folder, error.strerror or error),
            )
        else:
            self._close_model()

    def start(self, part: Streamed) -> Reading:
        self.bytes += part.size
        if rate := self._params.disk_rate:
            self._free_at = max(self._free_at, time.monotonic()) + part.size / rate
        offset = self._offsets.get(part.layer)
        if offset is None or not self._images:
            return Reading(part, self._from_model(part), self._free_at)
        image = part.slot[: part.size]
        pieces = [
            self._threads.submit(self._images.read, offset + at, image[at : at + _PIECE_BYTES])
            for at in range(0, part.size, _PIECE_BYTES)
        ]
        return Reading(part, _ImageRead(pieces), self._free_at)

    def finish(self, reading: Reading) -> None:
        """Wait for it. If the model's own file cannot be read, this raises RingError."""
        try:
            reading.read.wait()
        except OSError as error:
            reading.read.cancel()
            layer, cause = reading.part.layer, error.strerror or error
            log.warning(
                "the image of layer %d cannot be read (%s), so it comes from the model from now on",
                *(layer, cause),
            )
            self._offsets.pop(layer, None)
            self._from_model(reading.part).wait()
        if (early := reading.due - time.monotonic()) > 0:
            time.sleep(early)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._close_model()
        if self._images:
            self._images.close()

    def _from_model(self, part: Streamed) -> Read:
        if not self._model:
            threads = min(self._params.io_threads, _MODEL_THREADS)
            self._model = DirectReader(min(self._params.chunk_kb, 512) << 10, threads)
        return self._model.fill(self._ops, part.matrices)

    def _close_model(self) -> None:
        if self._model:
            self._model.close()
            self._model = None
