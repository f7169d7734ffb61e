"""The CUDA host: NVIDIA's GPUs as Devices, through the driver alone.

A call that blocks in the driver cannot be interrupted, so none is made that could wait for a
kernel. The queue is kept shorter than the driver's, waits are polls, and memory is freed and
modules are loaded only while the queue is empty.
"""

import ctypes
import functools
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import DeviceError, InputError, KernelError
from pipeline.kernels.interface import Bytes
from pipeline.system import watchdog

from . import nvrtc
from .device import PATIENCE_S, Device, DeviceInfo, Launch, Variant

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# Results, attributes of a device, and flags, as in cuda.h
OUT_OF_MEMORY, NO_DEVICE, NOT_READY = 2, 100, 600
INTEGRATED, CAPABILITY_MAJOR, CAPABILITY_MINOR = 18, 75, 76
STREAM_NON_BLOCKING, EVENT_DISABLE_TIMING, CAPTURE_RELAXED = 1, 2, 2

_HOST, _HANDLE, _ADDRESS = c_void_p, c_void_p, c_uint64  # _ADDRESS is in device memory
_SIGNATURES: dict[str, tuple[type[Any], ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_HOST,),
    "cuGetErrorString": (c_int, _HOST),
    "cuDeviceGetCount": (_HOST,),
    "cuDeviceGet": (_HOST, c_int),
    "cuDeviceGetName": (_HOST, c_int, c_int),
    "cuDeviceGetUuid_v2": (_HOST, c_int),
    "cuDeviceGetAttribute": (_HOST, c_int, c_int),
    "cuDeviceTotalMem_v2": (_HOST, c_int),
    "cuDevicePrimaryCtxRetain": (_HOST, c_int),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_HOST,),
    "cuMemGetInfo_v2": (_HOST, _HOST),
    "cuMemAlloc_v2": (_HOST, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemAllocHost_v2": (_HOST, c_size_t),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, _HOST, c_size_t, _HANDLE),
    "cuMemcpyDtoHAsync_v2": (_HOST, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyDtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuMemsetD8Async": (_ADDRESS, c_ubyte, c_size_t, _HANDLE),
    "cuStreamCreate": (_HOST, c_uint),
    "cuStreamQuery": (_HANDLE,),
    "cuStreamBeginCapture_v2": (_HANDLE, c_int),
    "cuStreamEndCapture": (_HANDLE, _HOST),
    "cuEventCreate": (_HOST, c_uint),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventQuery": (_HANDLE,),
    "cuModuleLoadData": (_HOST, _HOST),
    "cuModuleGetFunction": (_HOST, _HANDLE, c_char_p),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, _HOST, _HOST),
    "cuGraphInstantiateWithFlags": (_HOST, _HANDLE, c_uint64),
    "cuGraphDestroy": (_HANDLE,),
    "cuGraphLaunch": (_HANDLE, _HANDLE),
    "cuGraphExecDestroy": (_HANDLE,),
}

_STAGING_BYTES = 4 << 20  # in each of two pinned halves: one is filled while the other is sent
_MARK_EVERY, _MARKS = 64, 8  # an event after every 64 commands. The driver blocks at about 1,024
_MOST_ARGUMENTS = 64
_SPIN_S, _LONGEST_SLEEP_S = 200e-6, 2e-3
_opening = threading.Lock()


class CallError(Exception):
    """A result of the driver's other than success."""

    def __init__(self, function: str, result: int, meaning: str) -> None:
        super().__init__(f"{meaning} (error {result} from {function})")
        self.result = result


class Driver:
    """NVIDIA's driver, loaded at run time. Functions have its manual's names, without `_v2`."""

    def __init__(self, path: str) -> None:
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise InputError(f"CUDA needs NVIDIA's driver, which does not load: {error}") from None
        version = c_int()
        library.cuDriverGetVersion(byref(version))
        self.version = version.value // 1000, version.value % 1000 // 10
        if self.version < (12, 0):
            raise InputError(
                "NVIDIA's driver is for CUDA {}.{}. Update it to release 525 or later, "
                "for CUDA 12.".format(*self.version)
            )
        self.functions: dict[str, Callable[..., int]] = {}
        for name, signature in _SIGNATURES.items():
            function = self.functions[name.removesuffix("_v2")] = library[name]
            function.argtypes = signature

    def call(self, name: str, *arguments: object) -> None:
        if result := self.functions[name](*arguments):
            raise self._error(name, result)

    def get(self, name: str, kind: type[Any], *arguments: object) -> int:
        """What a function writes through its first argument."""
        value = kind()
        self.call(name, byref(value), *arguments)
        return int(value.value)

    def is_done(self, query: str, handle: int) -> bool:
        result = self.functions[query](handle)
        if result not in (0, NOT_READY):
            raise self._error(query, result)
        return result == 0

    def _error(self, name: str, result: int) -> CallError:
        meaning = c_char_p()
        self.functions["cuGetErrorString"](result, byref(meaning))
        return CallError(name, result, (meaning.value or b"unknown error").decode())


def load_driver() -> Driver:
    return _load(LIBRARY)


def devices() -> list[DeviceInfo]:
    """Opens no context, and so takes no device memory."""
    versions = nvrtc.installed()
    driver = load_driver()
    try:
        driver.call("cuInit", 0)
        count = driver.get("cuDeviceGetCount", c_int)
        return [_describe(driver, index, versions) for index in range(count)]
    except CallError as error:
        if error.result == NO_DEVICE:
            return []
        raise InputError(f"NVIDIA's driver does not start: {error}") from None


def open_device(index: int) -> Device:
    """The same Device each time, as a process has one context on a GPU for as long as it runs."""
    found = devices()
    if not 0 <= index < len(found):
        raise InputError(f"There is no device cuda:{index}: the driver lists {len(found)}.")
    with _opening:
        return _open(load_driver(), index, found[index])


def _describe(driver: Driver, index: int, versions: list[nvrtc.Nvrtc]) -> DeviceInfo:
    device = driver.get("cuDeviceGet", c_int, index)
    model, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.call("cuDeviceGetName", model, len(model), device)
    driver.call("cuDeviceGetUuid", uuid, device)
    software = "CUDA {}.{}".format(*driver.version)
    with suppress(InputError):  # which opening the device raises, while the others stay usable
        software += ", NVRTC {}.{}".format(*_compiler(driver, device, versions).nvrtc.version)
    return DeviceInfo(
        name=f"cuda:{index}",
        model=model.value.decode(errors="replace"),
        driver=software,
        identity=uuid.raw.hex(),
        memory=driver.get("cuDeviceTotalMem", c_size_t, device),
        shares_memory=bool(driver.get("cuDeviceGetAttribute", c_int, INTEGRATED, device)),
    )


def _compiler(driver: Driver, device: int, versions: list[nvrtc.Nvrtc]) -> nvrtc.Compiler:
    major = driver.get("cuDeviceGetAttribute", c_int, CAPABILITY_MAJOR, device)
    minor = driver.get("cuDeviceGetAttribute", c_int, CAPABILITY_MINOR, device)
    return nvrtc.compiler_for(10 * major + minor, driver.version[0], versions)


class _Resource:
    """Device memory or a graph, which goes back to the driver after its last reference."""

    __slots__ = ("__weakref__", "_device", "_release", "handle", "size")

    def __init__(self, device: "CudaDevice", release: str, handle: int, size: int = 0) -> None:
        self._device, self._release, self.handle, self.size = device, release, handle, size

    def at(self, offset: int, size: int) -> int:
        """The address of a range of this memory."""
        if offset < 0 or not 0 <= size <= self.size - offset:
            raise ValueError(f"{size} bytes at {offset} are outside a buffer of {self.size}")
        return self.handle + offset

    def __del__(self) -> None:
        self._device.drop(self._release, self.handle, self.size)


class _Kernel(NamedTuple):
    function: int
    threads: int


class CudaDevice:
    """One stream in a GPU's primary context. The Device protocol describes its methods."""

    def __init__(self, driver: Driver, index: int, info: DeviceInfo) -> None:
        self.info = info
        self._driver, self._call = driver, driver.call
        self._title = f"{info.name} ({info.model})"
        self._lock = threading.Lock()
        self._failure: str | None = None  # why the device is of no more use
        self._kernels: dict[Variant, _Kernel] = {}
        self._dropped: deque[tuple[str, int, int]] = deque()  # as `drop` takes them
        self._allocated = 0  # bytes, with those that are dropped but not yet released
        self._queued = 0  # commands since the queue was last seen empty
        self._marks: deque[int] = deque()  # recorded events that may be pending, the oldest first
        self._half, self._staged = 0, 0  # the half of the staging memory in use, and how much
        self._values = (c_uint64 * _MOST_ARGUMENTS)()  # a launch's arguments, 8 bytes apart
        start = ctypes.addressof(self._values)
        self._pointers = (c_void_p * _MOST_ARGUMENTS)(*range(start, start + 8 * _MOST_ARGUMENTS, 8))
        try:
            device = driver.get("cuDeviceGet", c_int, index)
            self._compiler = _compiler(driver, device, nvrtc.installed())
            self._context = driver.get("cuDevicePrimaryCtxRetain", c_void_p, device)
            with self._current():
                self._stream, self._capture_stream = (
                    driver.get("cuStreamCreate", c_void_p, STREAM_NON_BLOCKING) for _ in range(2)
                )
                self._spare_marks = [self._event() for _ in range(_MARKS)]
                self._half_sent = [self._event(), self._event()]
                pinned = driver.get("cuMemAllocHost", c_void_p, 2 * _STAGING_BYTES)
        except InputError as error:
            raise InputError(f"Cannot use {self._title}: {error}") from None
        except CallError as error:
            raise DeviceError(f"Cannot open {self._title}: {error}") from None
        self._pinned = pinned
        staging = (ctypes.c_uint8 * (2 * _STAGING_BYTES)).from_address(pinned)
        self._staging = np.ctypeslib.as_array(staging)

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        with self._checked():  # without the lock, so that it answers while another thread waits
            self._call("cuMemGetInfo", byref(free), byref(total))
        return free.value + self._dropped_bytes()

    def allocated(self) -> int:
        return self._allocated - self._dropped_bytes()

    def allocate(self, size: int) -> _Resource:
        size = max(size, 1)
        with self._lock, self._checked():
            if self._dropped:
                self._finish()
            try:
                address = self._driver.get("cuMemAlloc", c_uint64, min(size, 1 << 62))
            except CallError as error:
                if error.result != OUT_OF_MEMORY:
                    raise
                raise DeviceError(
                    f"{self._title} is out of memory: {size / 2**20:,.0f} MiB more are needed, "
                    f"and {self.free_memory() / 2**20:,.0f} MiB are free."
                ) from None
            self._allocated += size
        return _Resource(self, "cuMemFree", address, size)

    def write(self, buffer: _Resource, offset: int, data: Bytes) -> None:
        to = buffer.at(offset, len(data))
        for first in range(0, len(data), _STAGING_BYTES):
            piece = data[first : first + _STAGING_BYTES]
            with self._lock, self._checked():
                at = self._stage(len(piece))
                self._staging[at : at + len(piece)] = piece
                self._queue("cuMemcpyHtoDAsync", to + first, self._pinned + at, len(piece))

    def read(self, buffer: _Resource, offset: int, size: int, *more: _Resource) -> Bytes:
        sources = [one.at(offset, size) for one in (buffer, *more)]
        data, step = np.empty((len(sources), size), np.uint8), _STAGING_BYTES // len(sources)
        for first in range(0, size, step):
            pieces = data[:, first : first + step]
            with self._lock, self._checked():
                at, each = self._stage(pieces.size), pieces.shape[1]
                for number, source in enumerate(sources):
                    to = self._pinned + at + number * each
                    self._queue("cuMemcpyDtoHAsync", to, source + first, each)
                self._finish()
                pieces[:] = self._staging[at : at + pieces.size].reshape(pieces.shape)
        return data.ravel()

    def copy(
        self, to: _Resource, to_offset: int, source: _Resource, offset: int, size: int
    ) -> None:
        with self._lock, self._checked():
            self._queue("cuMemcpyDtoDAsync", to.at(to_offset, size), source.at(offset, size), size)

    def zero(self, buffer: _Resource, offset: int, size: int) -> None:
        with self._lock, self._checked():
            self._queue("cuMemsetD8Async", buffer.at(offset, size), 0, size)

    def compile(self, variant: Variant) -> _Kernel:
        self._raise_if_failed()
        if variant not in self._kernels:
            watchdog.advance(PATIENCE_S)
            try:
                image = self._compiler.image(variant)
            except KernelError as error:
                raise KernelError(f"{self._title}: {error}") from None
            with self._lock, self._checked():
                self._finish()
                self._kernels[variant] = self._load(variant, image)
        return self._kernels[variant]

    def launch(self, launch: Launch) -> None:
        with self._lock, self._checked():
            self._launch(launch, self._stream)
            self._count_command()

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        with self._lock, self._checked():
            graph = self._capture(launches)
            try:
                handle = self._driver.get("cuGraphInstantiateWithFlags", c_void_p, graph, 0)
            finally:
                self._call("cuGraphDestroy", graph)
        executable = _Resource(self, "cuGraphExecDestroy", handle)
        return functools.partial(self._replay, executable, tuple(launches))

    def wait(self) -> None:
        with self._lock, self._checked():
            self._finish()

    def drop(self, release: str, handle: int, size: int) -> None:
        """Release a resource now if the device is idle, and otherwise after the next wait.

        The garbage collector calls this, in any thread and in the midst of any other method.
        """
        self._dropped.append((release, handle, size))
        if self._lock.acquire(blocking=False):
            try:
                if not self._queued:
                    with suppress(DeviceError), self._checked():  # the next call reports a loss
                        self._finish()
            finally:
                self._lock.release()

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The context is this thread's only for a while, as other code may have its own."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.functions["cuCtxPopCurrent"](byref(c_void_p()))

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """The context, in which a failed call becomes a DeviceError."""
        self._raise_if_failed()
        try:
            with self._current():
                yield
        except CallError as error:
            if self._is_lost():
                self._failure = f"{self._title} is lost: {error}. Start this rank again."
                raise DeviceError(self._failure) from None
            cause = "is out of memory" if error.result == OUT_OF_MEMORY else "failed"
            raise DeviceError(f"{self._title} {cause}: {error}") from None

    def _is_lost(self) -> bool:
        """Whether the context is ruined, in which case every call returns an error."""
        try:
            with self._current():
                self._driver.is_done("cuStreamQuery", self._stream)
        except CallError:
            return True
        return False

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise DeviceError(self._failure)

    def _dropped_bytes(self) -> int:
        return sum(size for _, _, size in self._dropped.copy())

    def _event(self) -> int:
        return self._driver.get("cuEventCreate", c_void_p, EVENT_DISABLE_TIMING)

    def _load(self, variant: Variant, image: bytes) -> _Kernel:
        try:
            module = self._driver.get("cuModuleLoadData", c_void_p, image)
            name = variant.name.encode()
            function = self._driver.get("cuModuleGetFunction", c_void_p, module, name)
        except CallError as error:
            if error.result == OUT_OF_MEMORY or self._is_lost():
                raise
            raise KernelError(
                f"{self._title} does not load the kernel {variant.label}: {error}"
            ) from None
        return _Kernel(function, variant.threads)

    def _launch(self, launch: Launch, stream: int) -> None:
        layout, values = "=", []
        for argument in launch.arguments:
            if type(argument) is _Resource:
                layout, argument = layout + "Q", argument.handle
            elif argument is None:
                layout, argument = layout + "Q", 0
            else:
                layout += "f4x" if isinstance(argument, float | np.floating) else "i4x"
            values.append(argument)
        struct.pack_into(layout, self._values, 0, *values)
        function, threads = launch.kernel
        sizes = (*launch.groups, 1, threads, 1, 1)
        self._call("cuLaunchKernel", function, *sizes, 0, stream, self._pointers, None)

    def _capture(self, launches: Sequence[Launch]) -> c_void_p:
        """A new graph. The capture is relaxed, so threads may free memory on other devices."""
        graph = c_void_p()
        self._call("cuStreamBeginCapture", self._capture_stream, CAPTURE_RELAXED)
        try:
            for launch in launches:
                self._launch(launch, self._capture_stream)
        except BaseException:
            with suppress(CallError):
                self._call("cuStreamEndCapture", self._capture_stream, byref(graph))
                self._call("cuGraphDestroy", graph)
            raise
        self._call("cuStreamEndCapture", self._capture_stream, byref(graph))
        return graph

    def _replay(self, executable: _Resource, kept: tuple[Launch, ...]) -> None:
        """`kept` holds the graph's buffers for as long as the graph can run."""
        with self._lock, self._checked():
            self._queue("cuGraphLaunch", executable.handle)

    def _stage(self, size: int) -> int:
        """The offset of staging memory that no queued copy uses."""
        if self._staged + size > _STAGING_BYTES:
            self._call("cuEventRecord", self._half_sent[self._half], self._stream)
            self._poll("cuEventQuery", self._half_sent[1 - self._half])
            self._half, self._staged = 1 - self._half, 0
        at = self._half * _STAGING_BYTES + self._staged
        self._staged += -(-size // 256) * 256
        return at

    def _queue(self, function: str, *arguments: int) -> None:
        self._call(function, *arguments, self._stream)
        self._count_command()

    def _count_command(self) -> None:
        self._queued += 1
        if self._queued % _MARK_EVERY == 0:
            if not self._spare_marks:
                self._poll("cuEventQuery", self._marks[0])
                self._pass_marks()
            self._call("cuEventRecord", self._spare_marks[-1], self._stream)
            self._marks.append(self._spare_marks.pop())

    def _pass_marks(self) -> bool:
        """Whether the device has passed any since the last look."""
        before = len(self._marks)
        while self._marks and self._driver.is_done("cuEventQuery", self._marks[0]):
            self._spare_marks.append(self._marks.popleft())
        return len(self._marks) < before

    def _finish(self) -> None:
        """Wait until the queue is empty, and then release what was dropped."""
        if self._queued:
            self._poll("cuStreamQuery", self._stream)
            self._pass_marks()
            self._queued = self._staged = 0
        while self._dropped:
            release, handle, size = self._dropped.popleft()
            self._allocated -= size
            self._call(release, handle)

    def _poll(self, query: str, handle: int) -> None:
        """Each sleep is a hundredth of the time so far, which bounds what it adds to a step."""
        start = progress = time.perf_counter()
        watchdog.advance(PATIENCE_S + 5)  # so that this error, which says more, comes first
        while not self._driver.is_done(query, handle):
            now = time.perf_counter()
            if now - start < _SPIN_S:
                continue
            if self._pass_marks():
                progress = now
                watchdog.advance()
            elif now - progress > PATIENCE_S:
                self._failure = (
                    f"{self._title} is stuck: it has finished nothing for {PATIENCE_S:g} seconds. "
                    "Start this rank again."
                )
                raise DeviceError(self._failure)
            time.sleep(min((now - start) / 100, _LONGEST_SLEEP_S))


_open = functools.cache(CudaDevice)
_load = functools.cache(Driver)
