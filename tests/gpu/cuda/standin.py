"""Stand-ins for CUDA's driver and NVRTC, through which the real CUDA host drives emulated GPUs.

They are one library, built from emulator/ with g++, and kept with its kernels in pytest's cache.
"""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_long, c_size_t, c_uint64
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pipeline.kernels.gpu import cuda, nvrtc
from pipeline.system.cache import key_for
from tests.gpu.tools import require

SOURCES = Path(__file__).with_name("emulator")
_CHECKS = "thread,alignment,bounds,shift-exponent,float-cast-overflow"


class Reads(NamedTuple):
    """Bytes of a buffer that kernels have read."""

    first: int
    again_in_group: int  # by the group that read them last, for which they are in a cache
    again_elsewhere: int


class Standin:
    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "standin.so"
        self.library = ctypes.CDLL(str(self.path))
        self.library.standin_count.restype = c_long
        self.library.standin_take_findings.restype = c_char_p

    def install(self, patch):
        """The CUDA host finds the stand-ins in this process, until `patch` is undone."""
        compilers = [nvrtc.Nvrtc(self.path)]
        patch.setattr(cuda, "LIBRARY", str(self.path))
        patch.setattr(nvrtc, "installed", lambda: compilers)

    def environment(self, *architectures):
        """In which a new process finds the stand-ins where it would find the real libraries."""

        def before(name):
            return os.pathsep.join(filter(None, [str(self.folder), os.environ.get(name)]))

        devices = " ".join(map(str, architectures))
        return {"STANDIN_DEVICES": devices} | {
            name: before(name) for name in ("LD_LIBRARY_PATH", "PYTHONPATH")
        }

    def plug(self, *architectures, memory=1 << 30, driver=12040):
        """New GPUs, in place of those that the driver listed."""
        devices = " ".join(map(str, architectures)).encode()
        self.library.standin_plug(devices, c_size_t(memory), driver)
        cuda._open.cache_clear()
        cuda._load.cache_clear()

    def open(self, architecture, **options):
        self.plug(architecture, **options)
        return cuda.open_device(0)

    def hang_after(self, commands, device=0):
        self.library.standin_hang_after(device, c_long(commands))

    def slow_down(self, device=0):
        """It runs one command each time it is polled."""
        self.library.standin_slow_down(device)

    def lose(self, device=0):
        self.library.standin_lose(device)

    def contexts(self):
        """How many this thread has pushed."""
        return self.library.standin_contexts()

    def start_counting(self):
        self.library.standin_start_counting()

    def count(self, name):
        """Calls of a driver's function, `kernels` that have run, or `waits` of the host."""
        return sum(self.library.standin_count(f"{name}{end}".encode()) for end in ("", "_v2"))

    def reads(self, buffer):
        counts = (c_long * 3)()
        self.library.standin_reads(c_uint64(buffer.handle), counts)
        return Reads(*counts)

    def take_findings(self):
        """The rules that were broken since the last call, and the kernels' faults."""
        return self.library.standin_take_findings().decode().splitlines()


def build(cache):
    """The stand-ins, in a folder under `cache`."""
    require(sys.platform == "linux" and shutil.which("g++"), "the emulated GPU needs Linux and g++")
    try:
        headers = [
            distribution(f"nvidia-cuda-{name}-cu12").locate_file(f"nvidia/cuda_{name}/include")
            for name in ("runtime", "nvrtc")
        ]
    except PackageNotFoundError as error:
        require(False, str(error))
    texts = [path.read_bytes() for path in [Path(__file__), *sorted(SOURCES.iterdir())]]
    folder = cache / key_for(texts, SOURCES)
    with FileLock(cache / "lock"):
        if not (folder / "libcuda.so.1").exists():
            for old in cache.glob("*/"):
                shutil.rmtree(old)
            _build(folder, headers)
    return Standin(folder)


def _build(folder, headers):
    library, kernels = folder / "standin.so", folder / "kernels"
    package = folder / "nvidia" / "cuda_nvrtc" / "lib"
    package.mkdir(parents=True)
    kernels.mkdir()
    common = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
    kernel = [
        *common,
        *("-O1", "-march=native", "-fno-math-errno", "-fno-exceptions", "-pipe", f"-I{SOURCES}"),
        *(f"-fsanitize={_CHECKS}", "-fno-sanitize-recover=all"),
        *("--param=tsan-instrument-func-entry-exit=0", "-Wno-unknown-pragmas"),
        *("-shared", "-nostdlib", "-Wl,--no-as-needed", str(library)),
    ]
    own = [
        *common,
        *("-Wall", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"),  # which forbids fibres' longjmp
        *(f"-isystem{path}" for path in headers),
        f"-DFOLDER={json.dumps(str(kernels))}",
        f"-DCOMPILE={json.dumps(shlex.join(kernel))}",
    ]

    def compile_one(name):
        speed = "-O2" if name == "lanes" else "-O0"
        subprocess.run([*own, speed, "-c", SOURCES / f"{name}.cpp"], cwd=folder, check=True)
        return folder / f"{name}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, ("lanes", "driver", "nvrtc")))
    subprocess.run(["g++", "-shared", *objects, "-o", library], check=True)
    (folder / "nvidia" / "__init__.py").touch()
    (package / "libnvrtc.so.12").symlink_to(library)
    (folder / "libcuda.so.1").symlink_to(library)
