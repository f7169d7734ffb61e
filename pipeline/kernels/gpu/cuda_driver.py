"""The part of CUDA's driver API that the CUDA host calls, loaded at run time."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from pipeline.errors import InputError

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


class CallError(Exception):
    """A result of the driver's other than success."""

    def __init__(self, function: str, result: int, meaning: str) -> None:
        super().__init__(f"{meaning} (error {result} from {function})")
        self.result = result


class Driver:
    """NVIDIA's driver library. Functions go by their names in its manual, without `_v2`."""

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


def load() -> Driver:
    return _load(LIBRARY)


_load = functools.cache(Driver)
