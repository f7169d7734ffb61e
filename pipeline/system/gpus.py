"""Whether this machine seems to have a GPU, found out without loading any driver."""

import os
import platform
import sys
from pathlib import Path

_NVIDIA_FILES = ("dev/nvidia[0-9]*", "dev/nvhost-gpu", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so*")
# A render node exists only for a GPU that computes. Then come AMD's, WSL's, Mali's and Adreno's.
_OTHER_FILES = ("dev/dri/renderD*", "dev/kfd", "dev/dxg", "dev/mali*", "dev/kgsl*")


def likely_hosts(root: Path = Path("/")) -> list[str]:
    """Those of `cuda` and `opencl` that may find a GPU, the better one first."""
    if sys.platform == "win32":
        system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
        nvidia, other = ((system / name).exists() for name in ("nvcuda.dll", "OpenCL.dll"))
    elif sys.platform == "darwin":
        nvidia, other = False, platform.machine() == "arm64"
    else:
        nvidia, other = (
            any(any(root.glob(pattern)) for pattern in patterns)
            for patterns in (_NVIDIA_FILES, _OTHER_FILES)
        )
    return ["cuda"] * nvidia + ["opencl"] * (nvidia or other)
