"""A rank's streamed matrices: finding them, placing them in the pool, and counting the reads."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from pipeline.errors import InputError
from pipeline.kernels.interface import Array, Matrix, StoredMatrix
from pipeline.kernels.interface.experts import Routes
from pipeline.model.blocks import load_block
from pipeline.model.loader import Loader
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import Assignment
from pipeline.system.files import ALIGNMENT
from pipeline.system.memory import landing

from .layout import Layout, lay_out, room_in
from .pool import Pool
from .source import LayerSource, StreamedLayer

log = logging.getLogger(__name__)

_ROUTER = ".ffn_gate_inp."
_Matrices = dict[int, list[StoredMatrix]]  # by layer, without the routed experts


class Streamer:
    """Streams those of a rank's matrices that a layout leaves on disk, through a pool of slots.

    `views` has these matrices by name, for the loader to use in place of loading them. A streamer
    belongs to the computing thread.
    """

    def __init__(
        self, load: Loader, matrices: _Matrices, layout: Layout, params: ContextParams
    ) -> None:
        ops = load.ops
        chosen = [pair for pair in zip(matrices, layout.streamed, strict=True) if pair[1]]
        self._slots, size = min(layout.slots, len(chosen)), _aligned(layout.slot_bytes)
        self._pool_bytes = self._slots * size
        self._images = params.layer_images == "on" and ops.backend == "native"
        memory = (landing if self._images else ops.memory)(self._pool_bytes)
        self._parts: list[StreamedLayer] = []
        for index, (layer, picks) in enumerate(chosen):
            start, used, views = index % self._slots * size, 0, []
            for stored in (matrices[layer][pick] for pick in picks):
                views.append((stored, ops.matrix_in(stored, memory, start + used)))
                used += ops.matrix_bytes(stored)
            slot = memory[start : start + size] if self._images else None
            self._parts.append(StreamedLayer(layer, slot, _aligned(used), views))
        self.views = {stored.name: view for part in self._parts for stored, view in part.matrices}
        self._params = params
        self._source = LayerSource(ops, params)
        self._pool: Pool | None = None

    def start(self, check: Callable[[], None]) -> None:
        if self._images:
            self._source.make_images(self._parts, check)
        self._pool = Pool(self._parts, self._slots, self._source, self._params.prefetch == "on")
        log.info(
            "%s of its layers come from disk for each batch, through a pool of %s",
            *(shown_size(self.stats()["streamed_bytes"]), shown_size(self._pool_bytes)),
        )

    def hold(self, layer: int) -> AbstractContextManager[None]:
        """A context in which the layer can run."""
        assert self._pool
        return self._pool.hold(layer)

    def stats(self) -> dict[str, Any]:
        return {
            "streamed_bytes": sum(part.size for part in self._parts),
            "pool_bytes": self._pool_bytes,
            "image_bytes": self._source.image_bytes,
            "bytes_read": self._source.bytes,
            "wait_s": self._pool.wait_s if self._pool else 0.0,
        }

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._source.close()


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
    return sum(
        4 * math.prod(shape)
        for name, shape in load.config.layer_tensors(layer).items()
        if name not in names and "_exps." not in name and load.checkpoint.has(name)
    )


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
