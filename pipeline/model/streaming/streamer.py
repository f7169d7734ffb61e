"""The layers that a rank reads from disk for each batch, into a pool of slots.

A layer comes from its image, a copy on disk as it lies in memory, which needs no repacking. One
that has no image comes from the model's files.
"""

import errno
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from pipeline.errors import InputError
from pipeline.kernels.interface import Array, Matrix, Memory, Ops, Routes, StoredMatrix
from pipeline.kernels.read_queue import Job
from pipeline.model.blocks import load_block
from pipeline.model.files.disk_reader import DiskReader
from pipeline.model.loader import Loader
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import Assignment
from pipeline.system import watchdog
from pipeline.system.cache import cache_folder
from pipeline.system.files import ALIGNMENT, bypass_cache, read_at, write_at
from pipeline.system.memory import landing

from .layout import Layout, lay_out, room_in

log = logging.getLogger(__name__)


_SPARE_DISK_BYTES = 1 << 30
_IN_MEMORY = ("tmpfs", "ramfs")
_TRIES = 3
# The system cuts so large a read into many requests, so two threads keep a drive's queue full.
_IMAGE_PIECE_BYTES = 8 << 20
_IMAGE_THREADS = 2
_MODEL_THREADS = 4  # each has a buffer, and repacks what it has read
_ROUTER = ".ffn_gate_inp."
_Matrices = dict[int, list[StoredMatrix]]  # by layer, without the routed experts


def folder_for(params: ContextParams) -> Path:
    return cache_folder("layers", params.cache_dir)


class Images:
    """A temporary file of layers as they lie in memory.

    The file has no name: no other process sees it, and it goes however this one ends.
    One thread adds images, and any may then read them. Failures raise OSError.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if _file_system(folder) in _IN_MEMORY:
            raise OSError("it is in memory, not on a disk")
        self._folder, self._limit = folder, limit
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._direct = _bypass_cache(self._file.fileno(), True)
        self.size = 0

    def add(self, image: memoryview) -> int:
        """Append an image, which must be aligned at both ends, and return its offset."""
        if self._limit is not None and self.size + len(image) > self._limit:
            raise OSError(f"--cache-limit is {shown_size(self._limit)}")
        if shutil.disk_usage(self._folder).free - len(image) < _SPARE_DISK_BYTES:
            raise OSError(f"that would leave under {shown_size(_SPARE_DISK_BYTES)} of its disk")
        offset, descriptor = self.size, self._file.fileno()
        try:
            self._write(image, offset)
        except OSError:
            with suppress(OSError):
                os.ftruncate(descriptor, offset)
            raise
        self.size += len(image)
        return offset

    def read(self, offset: int, into: memoryview) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                count = read_at(self._file.fileno(), into, offset)
                if count == len(into):
                    return
                raise OSError(f"only {count:,} of {len(into):,} bytes came from offset {offset:,}")
            except OSError:
                if not tries_left:
                    raise

    def close(self) -> None:
        self._file.close()

    def _write(self, image: memoryview, offset: int) -> None:
        descriptor, done = self._file.fileno(), 0
        while done < len(image):
            try:
                done += write_at(descriptor, image[done : done + (1 << 30)], offset + done)
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._direct = _bypass_cache(descriptor, False)
        if not self._direct:
            os.fsync(descriptor)  # a late failure of the write must not pass unseen


def _bypass_cache(descriptor: int, on: bool) -> bool:
    """Whether reads now bypass the page cache, where they would only push out what others need."""
    if not (on := bypass_cache(descriptor, on)):
        log.warning("this file system has no direct I/O, so streamed layers use the page cache")
    return on


def _file_system(folder: Path) -> str:
    folder = folder.resolve()
    mounts = {
        mount.mountpoint: mount.fstype
        for mount in psutil.disk_partitions(all=True)
        if folder.is_relative_to(mount.mountpoint)
    }
    return str(mounts[max(mounts, key=len)]) if mounts else ""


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


class Streamer:
    """Streams those of a rank's matrices that a layout leaves on disk, through a pool of slots.

    `views` has these matrices by name, for the loader to use in place of loading them. Part `i`
    always goes to slot `i % slots`, so that they are made once. Layers run in order, lap after lap
    and batch after batch. So with --prefetch, a slot that comes free starts at once on the next of
    its layers, even if that is for a token not yet chosen. It belongs to the computing thread.
    """

    def __init__(
        self, load: Loader, matrices: _Matrices, layout: Layout, params: ContextParams
    ) -> None:
        ops = load.ops
        chosen = [pair for pair in zip(matrices, layout.streamed, strict=True) if pair[1]]
        slots, size = min(layout.slots, len(chosen)), _aligned(layout.slot_bytes)
        self._pool_bytes = slots * size
        self._images = params.layer_images == "on" and ops.backend == "native"
        memory = (landing if self._images else ops.memory)(self._pool_bytes)
        self._parts: list[StreamedLayer] = []
        for index, (layer, picks) in enumerate(chosen):
            start, used, views = index % slots * size, 0, []
            for stored in (matrices[layer][pick] for pick in picks):
                views.append((stored, ops.matrix_in(stored, memory, start + used)))
                used += ops.matrix_bytes(stored)
            slot = memory[start : start + size] if self._images else None
            self._parts.append(StreamedLayer(layer, slot, _aligned(used), views))
        self.views = {stored.name: view for part in self._parts for stored, view in part.matrices}
        self._index = {part.layer: index for index, part in enumerate(self._parts)}
        self._slots: list[LayerRead | None] = [None] * slots
        self._source, self._prefetch = LayerSource(ops, params), params.prefetch == "on"
        self._wait_s = 0.0

    def start(self, check: Callable[[], None]) -> None:
        if self._images:
            self._source.make_images(self._parts, check)
        self._prefetch_from(0)
        log.info(
            "%s of its layers come from disk for each batch, through a pool of %s",
            *(shown_size(self.stats()["streamed_bytes"]), shown_size(self._pool_bytes)),
        )

    @contextmanager
    def hold(self, layer: int) -> Iterator[None]:
        """Wait for the layer's matrices, and keep their values for as long as the block lasts."""
        index = self._index.get(layer)
        if index is None:
            yield
            return
        began = time.perf_counter()
        queued = sum(read.part.size for read in self._slots if read)
        disk_s = (queued + self._parts[index].size) / watchdog.SLOWEST_BYTES_PER_S
        watchdog.advance(disk_s)
        self._prefetch_from(index)
        try:
            read = self._start(index)
            watchdog.advance(disk_s + read.due - time.monotonic())
            self._source.finish(read)
        except BaseException:
            self._empty(index % len(self._slots))  # so that the next try reads it again
            raise
        self._wait_s += time.perf_counter() - began
        yield
        self._prefetch_from(index + 1)

    def stats(self) -> dict[str, Any]:
        return {
            "streamed_bytes": sum(part.size for part in self._parts),
            "pool_bytes": self._pool_bytes,
            "image_bytes": self._source.image_bytes,
            "bytes_read": self._source.bytes,
            "wait_s": self._wait_s,
        }

    def close(self) -> None:
        for slot in range(len(self._slots)):
            self._empty(slot)
        self._source.close()

    def _prefetch_from(self, first: int) -> None:
        """Give each slot the first of its parts from `first` on, nearest first."""
        if not self._prefetch:
            return
        count, slots = len(self._parts), len(self._slots)
        wanted: dict[int, int] = {}
        for step in range(first, first + 2 * slots):
            wanted.setdefault(step % count % slots, step % count)
        for slot, index in wanted.items():  # all first, so that none delays what is needed now
            if (read := self._slots[slot]) and read.part is not self._parts[index]:
                self._empty(slot)
        for index in wanted.values():
            self._start(index)

    def _start(self, index: int) -> LayerRead:
        slot, part = index % len(self._slots), self._parts[index]
        read = self._slots[slot]
        if not read or read.part is not part:
            self._empty(slot)
            read = self._slots[slot] = self._source.start(part)
        return read

    def _empty(self, slot: int) -> None:
        if read := self._slots[slot]:
            self._slots[slot] = None
            read.job.cancel()


def streamer_for(
    load: Loader, layers: Sequence[int], assignment: Assignment, params: ContextParams
) -> Streamer | None:
    """A streamer, unless these layers fit in the budget. No matrix is read yet."""
    if (budget := assignment.weight_budget) is None:
        return None
    matrices = {layer: _matrices_of(load, layer) for layer in layers}
    small = sum(_small_bytes(load, layer, matrices[layer]) for layer in layers)
    totals = [sum(map(load.ops.matrix_bytes, stored)) for stored in matrices.values()]
    if sum(totals) + small <= budget:
        return None
    ring_share = len(assignment.layers) / load.config.layers
    # Routers stay if they can, since experts are prefetched by asking one before its layer's turn.
    others = {i: [one for one in matrices[i] if _ROUTER not in one.name] for i in layers}
    for free in others, matrices:
        sizes = [list(map(load.ops.matrix_bytes, stored)) for stored in free.values()]
        room = room_in(budget) - small - sum(totals) + sum(map(sum, sizes))
        layout = lay_out(sizes, room, len(assignment.windows), ring_share, params.prefetch == "on")
        if layout:
            return Streamer(load, free, layout, params)
    raise InputError(
        f"{shown_size(budget)} for its layers is too little: one of them takes "
        f"{shown_size(max(totals) + small)}, and reading it takes some more. "
        "Raise --max-memory, or use a smaller quantisation."
    )


class _NoExperts:
    """An ExpertStore that loads nothing, for a layer that is made only to list its matrices."""

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        raise RuntimeError("a layer that was only surveyed cannot run")

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        pass


def _matrices_of(load: Loader, layer: int) -> list[StoredMatrix]:
    """Only a block knows which matrices it wants in which types, so one is made, with no values."""
    ops, found = load.ops, list[StoredMatrix]()
    scratch, room = None, 0

    def note(stored: StoredMatrix) -> Matrix:
        nonlocal scratch, room
        found.append(stored)
        if (size := ops.matrix_bytes(stored)) > room:
            scratch, room = ops.memory(size), size
        return ops.matrix_in(stored, scratch, 0)

    with load.diverted(note):
        load_block(load, layer, "f16", lambda *_: _NoExperts())
    return found


def _small_bytes(load: Loader, layer: int, matrices: list[StoredMatrix]) -> int:
    """Norms, biases and the like, which stay resident as floats."""
    names = {stored.name for stored in matrices}
    return load.factor_bytes(layer) + sum(
        4 * math.prod(shape)
        for name, shape in load.config.layer_tensors(layer).items()
        if name not in names
        and name.startswith("blk.")
        and "_exps." not in name
        and load.checkpoint.has(name)
    )


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
