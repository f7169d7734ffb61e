"""NVRTC, NVIDIA's compiler as a library, from the wheel that the extra `[cuda]` installs."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import InputError, KernelError
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from .device import Variant, read_source, source_of

OLDEST_ARCHITECTURE = 60  # Pascal. An architecture is ten times the compute capability

_EXACT = ("--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false")
_LIBRARIES = (  # in the package `nvidia`: versions 12 and 13, on Linux and then on Windows
    "cuda_nvrtc/lib/libnvrtc.so.12",
    "cu13/lib/libnvrtc.so.13",
    "cuda_nvrtc/bin/nvrtc64_120_0.dll",
    "cu13/bin/x86_64/nvrtc64_130_0.dll",
)


class Compiled(NamedTuple):
    """What NVRTC makes of one kernel."""

    cubin: bytes  # empty for a virtual architecture
    ptx: bytes  # with a zero after it
    log: str


class Nvrtc:
    """One version of the library. Any threads may compile at once."""

    def __init__(self, path: Path) -> None:
        try:
            # NVRTC opens its helper by name, which Windows finds only if it is loaded already.
            helpers = (one for one in path.parent.glob("*-builtins*") if ".alt" not in one.name)
            self._helpers = [ctypes.CDLL(str(helper)) for helper in helpers]
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise InputError(f"Cannot load NVRTC: {error}") from None
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        self.version = major.value, minor.value
        self.architectures: list[int] = list(known)

    def compile(self, variant: Variant, target: str, *more: str) -> Compiled:
        """`target` is a real architecture such as sm_90, or a virtual one such as compute_90."""
        options = [option.encode() for option in (f"--gpu-architecture={target}", *_EXACT, *more)]
        program, text = c_void_p(), _source(variant).encode()
        self._call("nvrtcCreateProgram", byref(program), text, b"kernel.cu", 0, None, None)
        try:
            array = (c_char_p * len(options))(*options)
            failed = self._library.nvrtcCompileProgram(program, len(options), array)
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                errors = [line for line in log.splitlines() if "error" in line]
                cause = errors[0] if errors else self._explain(failed)
                raise KernelError(f"The kernel {variant.label} does not compile: {cause}")
            cubin = self._fetch(program, "CUBIN") if target.startswith("sm_") else b""
            return Compiled(cubin, self._fetch(program, "PTX"), log)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, content)
        return content.raw

    def _call(self, name: str, *arguments: object) -> None:
        if failed := getattr(self._library, name)(*arguments):
            raise KernelError(f"{name} failed: {self._explain(failed)}")

    def _explain(self, result: int) -> str:
        return str(self._library.nvrtcGetErrorString(result).decode())


class Compiler(NamedTuple):
    """A version of NVRTC, and what it builds for one device."""

    nvrtc: Nvrtc
    target: str

    def image(self, variant: Variant) -> bytes:
        """What the driver loads, from the disk cache if it is there."""
        key = key_for(_source(variant), _EXACT, self.target, self.nvrtc.version)
        path = cache_folder("kernels") / key
        image = load_record(path)
        if image is None:
            compiled = self.nvrtc.compile(variant, self.target)
            image = compiled.cubin or compiled.ptx
            save_record(path, image)
        return image


def installed() -> list[Nvrtc]:
    """The versions of NVRTC that are installed, the newest first."""
    package = find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or ()
    paths = [Path(folder, library) for folder in folders for library in _LIBRARIES]
    found = [_load(path) for path in paths if path.is_file()]
    if not found:
        raise InputError("CUDA needs its extra: pip install 'pipeline-run[cuda]'")
    return sorted(found, key=lambda nvrtc: nvrtc.version, reverse=True)


def compiler_for(architecture: int, driver_major: int, versions: list[Nvrtc]) -> Compiler:
    """A cubin loads on any driver of its major version, but PTX only on one as new as NVRTC.

    So PTX is only for a device that is newer than NVRTC, whose driver is newer too.
    """
    if architecture < OLDEST_ARCHITECTURE:
        raise InputError(f"it is sm_{architecture}, and the oldest that works is sm_60 (Pascal)")
    usable = [nvrtc for nvrtc in versions if nvrtc.version[0] <= driver_major]
    for nvrtc in usable:
        if architecture in nvrtc.architectures:
            return Compiler(nvrtc, f"sm_{architecture}")
    for nvrtc in usable:
        if older := [known for known in nvrtc.architectures if known < architecture]:
            return Compiler(nvrtc, f"compute_{max(older)}")
    raise InputError(
        f"sm_{architecture} on a CUDA {driver_major} driver needs NVRTC 12: "
        "pip install 'pipeline-run[cuda]'"
    )


_load = functools.cache(Nvrtc)


def _source(variant: Variant) -> str:
    return source_of(variant, read_source("lanes_cuda.h"))
