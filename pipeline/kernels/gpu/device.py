"""What the GPU ops ask of a host, which is CUDA or OpenCL: memory, a compiler, and one queue."""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, Protocol, TypeAlias

from pipeline.kernels.interface import Bytes

Buffer: TypeAlias = Any  # device memory, which is freed when its last reference goes
Kernel: TypeAlias = Any  # compiled, and ready to launch
Argument: TypeAlias = Buffer | int | float | None  # a pointer, an int, a float or a null pointer

PATIENCE_S = 120.0  # a device that finishes nothing for this long is stuck


class DeviceInfo(NamedTuple):
    """What a host tells of a device without opening it."""

    name: str  # as --device takes it: cuda:0 or opencl:1
    model: str
    driver: str  # its version, and the compiler's if that is apart
    identity: str  # the same in every process of this machine, and through either host if it can be
    memory: int  # bytes
    is_cpu: bool = False
    shares_memory: bool = False  # with the CPU


class Variant(NamedTuple):
    """A kernel of src/, with the macros that specialise it. THREADS is one of them."""

    file: str
    name: str
    macros: tuple[tuple[str, str], ...]
    label: str  # what a message calls it

    @property
    def threads(self) -> int:
        return int(dict(self.macros)["THREADS"])


class Launch(NamedTuple):
    """One run of a kernel."""

    kernel: Kernel
    groups: tuple[int, int]  # each is the kernel's THREADS threads; neither count is 0
    arguments: tuple[Argument, ...]


class Device(Protocol):
    """An open GPU with one queue. Work runs in order, and only `read` and `wait` wait for it.

    Any thread may call, and `write` also while another thread launches. Every failure is a
    DeviceError that names the device and the cause. Once the device is lost or stuck, every later
    call raises that error again, at once.
    """

    @property
    def info(self) -> DeviceInfo: ...

    def free_memory(self) -> int:
        """Bytes that could be allocated now, as far as the driver tells."""

    def allocated(self) -> int:
        """Bytes in this process's buffers."""

    def allocate(self, size: int) -> Buffer:
        """At least one byte, aligned to 256. Work that was queued on a buffer outlives it."""

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """`data` is one contiguous row, and may change as soon as this returns."""

    def read(self, buffer: Buffer, offset: int, size: int, *more: Buffer) -> Bytes:
        """A new array, with that range of each buffer in turn, for one wait."""

    def copy(self, to: Buffer, to_offset: int, source: Buffer, offset: int, size: int) -> None:
        """The two ranges do not overlap."""

    def zero(self, buffer: Buffer, offset: int, size: int) -> None: ...

    def compile(self, variant: Variant) -> Kernel:
        """The kernel, from the disk cache if it is there. KernelError if it does not compile."""

    def launch(self, launch: Launch) -> None: ...

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that launches these again. It keeps their buffers. Nothing runs now."""

    def wait(self) -> None:
        """Until the queue is empty, or for PATIENCE_S in which nothing finishes."""


def source_of(variant: Variant, lanes: str) -> str:
    """One text: the macros, a host's lane layer, and the kernel's file with all it includes."""
    defines = "".join(f"#define {name} {value}\n" for name, value in variant.macros)
    return f"{defines}#define KERNEL_{variant.name} 1\n{lanes}\n{_included(variant.file, set())}"


def read_source(file: str) -> str:
    return (files(__package__) / "src" / file).read_text("utf-8")


def _included(file: str, seen: set[str]) -> str:
    """Not every OpenCL compiler finds a folder of headers, or notices that one has changed."""
    if file in seen:
        return ""
    seen.add(file)
    return "\n".join(
        _included(line.split('"')[1], seen) if line.startswith('#include "') else line
        for line in read_source(file).splitlines()
    )


def variant(file: str, name: str, label: str = "", **macros: object) -> Variant:
    given: Mapping[str, object] = {"THREADS": 256} | macros
    pairs = tuple((macro, str(value)) for macro, value in given.items())
    return Variant(file, name, pairs, f"{name} ({label})" if label else name)
