"""Device memory for activations, which is reused, and for caches, which grows."""

import math
from collections import defaultdict
from collections.abc import Callable

from .device import Buffer, Device

_GROWTH = 8  # a pool grows by this fraction of itself, so at most that much lies unused


def power_of_two_for(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class Array:
    """Four-byte values on the device. Its buffer is free for another once it is dropped."""

    __slots__ = ("_spare", "buffer", "quantised", "shape")

    def __init__(self, shape: tuple[int, ...], buffer: Buffer, spare: list[Buffer]) -> None:
        self.shape, self.buffer, self._spare = shape, buffer, spare
        self.quantised: Array | None = None  # the same values as a product takes them, if known

    def __len__(self) -> int:
        return self.shape[0]

    def __del__(self) -> None:
        self._spare.append(self.buffer)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Allocator:
    """A caching allocator, which keeps the buffers of dropped arrays by size. The queue runs in
    order, so a buffer may be handed out again while work on its last contents is waiting."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)

    def array(self, *shape: int) -> Array:
        size = max(power_of_two_for(4 * math.prod(shape)), 256)
        spare = self._spare[size]
        return Array(shape, spare.pop() if spare else self._device.allocate(size), spare)


class Slot(int):
    """The number of a page or state in its pool, to which it returns when dropped."""

    pool: "Pool"

    def __del__(self) -> None:
        self.pool.free.append(int(self))


class Pool:
    """One layer's pages or states, end to end in one buffer, so that a table of numbers finds them.

    It grows by at least `step` slots into a new buffer, and calls `moved` first.
    """

    def __init__(
        self, device: Device, slot_bytes: int, step: int, moved: Callable[[], None]
    ) -> None:
        self.buffer: Buffer = None
        self.free: list[int] = []
        self._device, self._slot_bytes, self._step, self._moved = device, slot_bytes, step, moved
        self._count = 0

    def take(self) -> Slot:
        """A free slot, which holds zeros or what its last owner left."""
        if not self.free:
            self._grow()
        slot = Slot(self.free.pop())
        slot.pool = self
        return slot

    def copy(self, source: Slot) -> Slot:
        slot, size = self.take(), self._slot_bytes
        self._device.copy(self.buffer, slot * size, self.buffer, source * size, size)
        return slot

    def _grow(self) -> None:
        self._moved()
        count = self._count + max(self._count // _GROWTH, self._step)
        used, size = self._count * self._slot_bytes, count * self._slot_bytes
        buffer = self._device.allocate(size)
        if used:
            self._device.copy(buffer, 0, self.buffer, 0, used)
            self._device.wait()  # or every layer's old buffer could be held at once
        self._device.zero(buffer, used, size - used)
        self.free += reversed(range(self._count, count))
        self.buffer, self._count = buffer, count
