"""How a streamed layer gets into its slot: from its image if it has one, else from the model."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pipeline.kernels.interface import Matrix, Ops, StoredMatrix
from pipeline.kernels.interface.base import Memory
from pipeline.kernels.read_queue import Job
from pipeline.model.files.disk_reader import DiskReader
from pipeline.params import ContextParams

from .images import Images, folder_for

log = logging.getLogger(__name__)

# The system cuts so large a read into many requests, so two threads keep a drive's queue full.
_IMAGE_PIECE_BYTES = 8 << 20
_IMAGE_THREADS = 2
_MODEL_THREADS = 4  # each has a buffer, and repacks what it has read


class StreamedLayer(NamedTuple):
    """The part of a layer that is not resident."""

    layer: int
    slot: Memory  # only where it may be read from an image
    size: int  # of the slot's first part, which its matrices fill
    matrices: list[tuple[StoredMatrix, Matrix]]


class LayerRead(NamedTuple):
    """A read of one layer that has been started."""

    part: StreamedLayer
    job: Job
    due: float  # --disk-rate allows its end no sooner


class LayerSource:
    """Chooses where each streamed layer is read from, and holds the reads to --disk-rate.

    It belongs to the computing thread. Reads run in the order in which they were started.
    """

    def __init__(self, ops: Ops, params: ContextParams) -> None:
        self.bytes = 0
        self._ops, self._params = ops, params
        self._reader = self._new_reader(min(params.io_threads, _MODEL_THREADS))
        self._images: Images | None = None
        self._offsets: dict[int, int] = {}  # of the images, by layer
        self._free_at = 0.0

    @property
    def image_bytes(self) -> int:
        return self._images.size if self._images and self._offsets else 0

    def make_images(self, parts: list[StreamedLayer], check: Callable[[], None]) -> None:
        """Write the images of as many layers as there is room for. This overwrites their slots."""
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
        else:  # images need neither the buffers nor the model's files
            self._reader.close()
            self._reader = self._new_reader(_IMAGE_THREADS)

    def start(self, part: StreamedLayer) -> LayerRead:
        self.bytes += part.size
        if rate := self._params.disk_rate:
            self._free_at = max(self._free_at, time.monotonic()) + part.size / rate
        offset = self._offsets.get(part.layer)
        if offset is None or not self._images:
            return LayerRead(part, self._from_model(part), self._free_at)
        image = part.slot[: part.size]
        pieces = [
            partial(self._images.read, offset + at, image[at : at + _IMAGE_PIECE_BYTES])
            for at in range(0, part.size, _IMAGE_PIECE_BYTES)
        ]
        return LayerRead(part, self._reader.queue.start_pieces(pieces), self._free_at)

    def finish(self, read: LayerRead) -> None:
        """Wait for a read. If the model's own file cannot be read, this raises RingError."""
        try:
            read.job.wait()
        except OSError as error:
            log.warning(
                "the image of layer %d cannot be read (%s), so it comes from the model from now on",
                *(read.part.layer, error.strerror or error),
            )
            self._offsets.pop(read.part.layer, None)
            self._from_model(read.part).wait()
        if (early := read.due - time.monotonic()) > 0:
            time.sleep(early)

    def close(self) -> None:
        self._reader.close()
        if self._images:
            self._images.close()

    def _new_reader(self, threads: int) -> DiskReader:
        return DiskReader(min(self._params.chunk_kb, 512) << 10, threads)

    def _from_model(self, part: StreamedLayer) -> Job:
        return self._reader.fill(self._ops, part.matrices)
