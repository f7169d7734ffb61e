"""The OpenCL host, for AMD, Intel and Apple GPUs. It needs OpenCL 1.2, through pyopencl."""

import ctypes
import struct
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import DeviceError, InputError, KernelError
from pipeline.kernels.interface import Bytes
from pipeline.options import shown_size
from pipeline.system import watchdog
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from . import device
from .device import DeviceInfo, Launch, Variant, read_source, source_of

_QUEUED_BYTES = 64 << 20  # of writes, each of which keeps a copy of its data until it is done
_QUEUED_COMMANDS = 4096
_GROUP_THREADS = 256
_POCL = "Portable Computing Language"


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise InputError("OpenCL needs an extra: pip install 'pipeline-run[opencl]'") from None
    return pyopencl


def _found() -> list[Any]:
    """GPUs come first, so that opencl:0 is one if there is any."""
    cl, found = _pyopencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise InputError("no OpenCL driver is installed") from None
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    return sorted(found, key=lambda one: not one.type & cl.device_type.GPU)


def _describe(index: int, one: Any) -> DeviceInfo:
    cl = _pyopencl()
    identity = f"{one.platform.name}/{one.name}/{index}"
    if "cl_khr_device_uuid" in one.extensions.split() and hasattr(cl.device_info, "UUID_KHR"):
        identity = bytes(one.get_info(cl.device_info.UUID_KHR)).hex()
    is_cpu = bool(one.type & cl.device_type.CPU)
    return DeviceInfo(
        name=f"opencl:{index}",
        model=one.name.strip(),
        driver=f"{one.platform.name} {one.driver_version}",
        identity=identity,
        memory=one.global_mem_size,
        is_cpu=is_cpu,
        shares_memory=is_cpu or bool(one.host_unified_memory),
    )


def devices() -> list[DeviceInfo]:
    return [_describe(index, one) for index, one in enumerate(_found())]


def open_device(index: int) -> "OpenClDevice":
    found = _found()
    if index >= len(found):
        raise InputError(f"there is no opencl:{index}: OpenCL has {len(found)} devices here")
    return OpenClDevice(_describe(index, found[index]), found[index])


class _Buffer:
    def __init__(self, memory: Any) -> None:
        self.memory = memory


class _Kernel(NamedTuple):
    program: Any
    variant: Variant
    instance: Any  # for launches that set their arguments anew


class OpenClDevice:
    """One in-order queue on an OpenCL device. The Device protocol describes its methods."""

    def __init__(self, info: DeviceInfo, found: Any) -> None:
        self.info, self._device, self._name = info, found, f"{info.name} ({info.model})"
        cl = self._cl = _pyopencl()
        self._lock = threading.RLock()
        self._failure: DeviceError | None = None
        self._queued: deque[tuple[Any, int]] = deque()  # events, with the bytes that each holds
        self._queued_bytes = 0
        self._sizes: dict[int, int] = {}
        self._kernels: dict[Variant, _Kernel] = {}
        if found.max_work_group_size < _GROUP_THREADS:
            raise KernelError(f"{self._name} cannot run {_GROUP_THREADS} threads in a group")
        self._options = ["-cl-std=CL1.2", "-w"]  # some compilers count their warnings on stderr
        if found.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        # PoCL has a cache of its own, and compiles a program again when asked for its binary.
        self._saves_binaries = found.platform.name != _POCL
        if found.platform.name == _POCL and info.is_cpu:
            self._options.append("-DNO_UNROLLING")
        with self._calling():
            self._context = cl.Context([found])
            self._queue = cl.CommandQueue(self._context)

    def allocated(self) -> int:
        return sum(list(self._sizes.values()))

    def free_memory(self) -> int:
        """OpenCL does not tell what other processes hold."""
        return self.info.memory - self.allocated()

    def allocate(self, size: int) -> _Buffer:
        # Drivers allocate on first use, and some then spill to the host's memory without a word.
        if size > (room := min(self.free_memory(), self._device.max_mem_alloc_size)):
            raise DeviceError(
                f"{self._name} is out of memory: it cannot give {shown_size(size)} in one piece, "
                f"but at most {shown_size(room)}"
            )
        with self._calling():
            buffer = _Buffer(self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, size))
        self._sizes[id(buffer)] = size
        weakref.finalize(buffer, self._sizes.pop, id(buffer))
        return buffer

    def write(self, buffer: _Buffer, offset: int, data: Bytes) -> None:
        place = {"dst_offset": offset, "is_blocking": False}
        self._enqueue(self._cl.enqueue_copy, buffer.memory, data.copy(), held=len(data), **place)

    def read(self, buffer: _Buffer, offset: int, size: int, *more: _Buffer) -> Bytes:
        out = np.empty((1 + len(more), size), np.uint8)
        place = {"src_offset": offset, "is_blocking": False}
        for row, source in zip(out, (buffer, *more), strict=True):
            self._enqueue(self._cl.enqueue_copy, row, source.memory, **place)
        self.wait()
        return out.ravel()

    def copy(self, to: _Buffer, to_offset: int, source: _Buffer, offset: int, size: int) -> None:
        places = {"byte_count": size, "src_offset": offset, "dst_offset": to_offset}
        self._enqueue(self._cl.enqueue_copy, to.memory, source.memory, **places)

    def zero(self, buffer: _Buffer, offset: int, size: int) -> None:
        self._enqueue(self._cl.enqueue_fill_buffer, buffer.memory, np.uint8(0), offset, size)

    def compile(self, variant: Variant) -> _Kernel:
        if variant not in self._kernels:
            self._kernels[variant] = self._build(variant)
        return self._kernels[variant]

    def launch(self, launch: Launch) -> None:
        with self._calling():
            self._start(_with_arguments(launch.kernel.instance, launch), launch)

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """OpenCL has no graphs, but a kernel object keeps its arguments."""
        with self._calling():
            ready = [(_with_arguments(self._instance(one.kernel), one), one) for one in launches]

        def replay() -> None:
            for instance, launch in ready:
                self._start(instance, launch)

        return replay

    def wait(self) -> None:
        """Polls, since OpenCL's own waits have no limit."""
        patience = device.PATIENCE_S
        with self._calling():
            self._queue.flush()
            watchdog.advance(patience + 5)
            began = progressed = time.monotonic()
            while self._queued:
                status, now = self._queued[0][0].command_execution_status, time.monotonic()
                if status == self._cl.command_execution_status.COMPLETE:
                    self._queued_bytes -= self._queued.popleft()[1]
                    progressed = now
                    watchdog.advance(patience + 5)
                elif status < 0:
                    raise self._lost(f"was lost: a command failed with status {status}")
                elif now - progressed > patience:
                    raise self._lost(f"is stuck: it has finished nothing for {patience:g} s")
                else:
                    time.sleep(min((now - began) / 32, 0.002))

    def _build(self, variant: Variant) -> _Kernel:
        cl, info = self._cl, self.info
        source = source_of(variant, read_source("lanes_opencl.h"))
        path = cache_folder("gpu-kernels") / key_for(info.model, info.driver, self._options, source)
        binary = load_record(path)
        try:
            with warnings.catch_warnings(action="ignore"):  # a compiler's remarks
                given = (source,) if binary is None else ([self._device], [binary])
                program = cl.Program(self._context, *given).build(self._options, cache_dir=False)
            instance = cl.Kernel(program, variant.name)
        except cl.Error as error:
            raise KernelError(
                f"the kernel {variant.label} does not compile for {self._name}: {error}"
            ) from None
        if binary is None and self._saves_binaries:
            save_record(path, program.binaries[0])
        return _Kernel(program, variant, instance)

    def _instance(self, kernel: _Kernel) -> Any:
        return self._cl.Kernel(kernel.program, kernel.variant.name)

    def _start(self, instance: Any, launch: Launch) -> None:
        threads, (x, y) = launch.kernel.variant.threads, launch.groups
        self._enqueue(self._cl.enqueue_nd_range_kernel, instance, (x * threads, y), (threads, 1))

    def _enqueue(
        self, command: Callable[..., Any], *given: Any, held: int = 0, **named: Any
    ) -> None:
        with self._calling():
            self._queued.append((command(self._queue, *given, **named), held))
            self._queued_bytes += held
            if self._queued_bytes > _QUEUED_BYTES or len(self._queued) > _QUEUED_COMMANDS:
                self.wait()

    def _lost(self, how: str) -> DeviceError:
        # Freeing an unfinished copy's event, or the queue, would wait for it for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._failure = DeviceError(f"{self._name} {how}")
        return self._failure

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._lock:
            if self._failure:
                raise DeviceError(*self._failure.args)
            try:
                yield
            except self._cl.MemoryError as error:
                raise DeviceError(f"{self._name} is out of memory: {error}") from None
            except self._cl.Error as error:
                raise self._lost(f"was lost: {error}") from None


def _with_arguments(instance: Any, launch: Launch) -> Any:
    for index, value in enumerate(launch.arguments):
        if isinstance(value, int | float):
            instance.set_arg(index, struct.pack("i" if isinstance(value, int) else "f", value))
        else:
            instance.set_arg(index, value and value.memory)
    return instance
