"""The drive's own rate for a model's experts."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.kernels.interface import Bytes
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.files.blob import Extent
from pipeline.model.files.disk_reader import AlignedFiles, Buffer
from pipeline.system.files import ALIGNMENT, forget
from pipeline.system.memory import landing

_MOST_BYTES = 512 << 20


def stored_matrices(checkpoint: Checkpoint, counts: dict[int, int]) -> list[Extent]:
    """The first experts' matrices, in file order. `counts` is each layer's number of experts."""
    found = set[Extent]()
    for layer, count in counts.items():
        for name in "gate", "up", "down":
            pieces = checkpoint.pieces(f"blk.{layer}.ffn_{name}_exps.weight")
            parts = 1 if len(pieces) >= count else count  # a tensor for each expert, or a stack
            for path, info in pieces:
                size = info.size // parts
                found |= {Extent(path, info.offset + n * size, size) for n in range(parts)}
        if sum(extent.size for extent in found) > 4 * _MOST_BYTES:
            break
    chosen, room = [], _MOST_BYTES
    for extent in sorted(found):
        if room > 0 and extent.size:
            chosen.append(extent)
            room -= extent.size
    return chosen


def _buffers(count: int, size: int) -> Bytes:
    """`[count, bytes]`, on huge pages, as the native reader's are."""
    size += -size % ALIGNMENT
    memory = np.frombuffer(landing(count * size), np.uint8)
    memory[::ALIGNMENT] = 0
    return memory.reshape(count, size)


def read_rate(matrices: Sequence[Extent], chunk: int, threads: int) -> float:
    """Bytes a second."""
    forget({extent.path for extent in matrices})
    files, step = AlignedFiles(chunk), max(chunk - ALIGNMENT, ALIGNMENT)
    pieces = [
        Extent(path, offset + at, min(step, size - at))
        for path, offset, size, _ in matrices
        for at in range(0, size, step)
    ]
    memory = _buffers(threads, max(piece.size for piece in pieces) + 2 * ALIGNMENT)
    left = iter(pieces)  # which the threads share

    def drain(memory: Bytes) -> None:
        buffer = Buffer(memory)
        for piece in left:
            files.read(piece, buffer)

    try:
        began = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(drain, memory))
        return sum(piece.size for piece in pieces) / (time.perf_counter() - began)
    finally:
        files.close()
