"""A guess at whether this machine has a GPU, made from file names without loading a driver."""

import os
import platform
import sys
from pathlib import Path

_NVIDIA_FILES = ("dev/nvidia[0-9]*", "dev/nvhost-gpu", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so*")
# A render node exists only for a GPU that computes. Then come AMD's, WSL's, Mali's and Adreno's.
_OTHER_FILES = ("dev/dri/renderD*", "dev/kfd", "dev/dxg", "dev/mali*", "dev/kgsl*")


def likely_hosts(root: Path = Path("/")) -> list[str]:
    """The GPU APIs, of `cuda` and `opencl`, that may find a device here, the better one first."""
    if sys.platform == "win32":
        system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
        nvidia, other = (system / "nvcuda.dll").exists(), (system / "OpenCL.dll").exists()
    elif sys.platform == "darwin":
        nvidia, other = False, platform.machine() == "arm64"
    else:
        nvidia = any(any(root.glob(pattern)) for pattern in _NVIDIA_FILES)
        other = any(any(root.glob(pattern)) for pattern in _OTHER_FILES)
    if nvidia:
        return ["cuda", "opencl"]
    return ["opencl"] if other else []
