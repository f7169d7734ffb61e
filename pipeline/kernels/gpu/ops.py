"""The whole op set on a GPU, whose kernels must give the CPU's bits before a model uses them."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.metadata import version
from importlib.resources import files

import numpy as np

from pipeline.errors import KernelError
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from .cases import Case, cases_for
from .device import Device, DeviceInfo
from .encoder import GpuEncoder
from .experts import GpuExperts
from .index import GpuIndex
from .recurrent import GpuRecurrent

log = logging.getLogger(__name__)


class GpuOps(GpuIndex, GpuExperts, GpuRecurrent, GpuEncoder):
    """The GPU backend. If `checked`, each kernel is compared with the CPU before its first use."""

    def __init__(self, device: Device, checked: bool = True) -> None:
        check = partial(require, device.info, partial(GpuOps, device, checked=False))
        once = lru_cache(maxsize=None, typed=True)  # needs of two kinds may be equal as tuples
        super().__init__(device, once(check) if checked else lambda need: None)


def require(info: DeviceInfo, unchecked: Callable[[], GpuOps], need: object) -> None:
    """Check a need's kernels, once for a device, driver and release. Raises KernelError."""
    host = info.name.partition(":")[0]
    key = key_for(host, info.identity, info.model, info.driver, _release(), need)
    path = cache_folder("gpu-checks") / key
    if load_record(path) is None:
        log.debug("checking %s on %s", need, info.name)
        ops = unchecked()
        for case in cases_for(need):
            compare(ops, case)
        save_record(path, b"passed")


def compare(ops: GpuOps, case: Case) -> None:
    """Raises KernelError on a difference, naming the kernels that this case was first to launch."""
    cpu = NativeOps(1, usable_isas()[0])
    known = len(ops.launched)
    pairs = zip(case.run(ops), case.run(cpu), strict=True)
    if all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs):
        return
    kernels = list(ops.launched)[known:] or ops.launched
    info, names = ops.device.info, " or ".join(kernel.label for kernel in kernels)
    hint = ", which may lack a fused multiply-add" if cpu.isa == "portable" else ""
    raise KernelError(
        f"on {info.name} ({info.model}), the kernel {names} does not give the results of "
        f"the CPU{hint}, for {case.name}"
    )


@cache
def _release() -> str:
    """The version, and a digest of the kernels, which a checkout can change within a version."""
    sources = sorted((files(__package__) / "src").iterdir(), key=lambda file: file.name)
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources))
    return f"{version('pipeline-run')} {digest.hexdigest()}"
