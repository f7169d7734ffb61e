"""Which ops a rank gets for its flags. Only the chosen backend is imported."""

import importlib.util
import logging
import math
import os
from pathlib import Path

import psutil

from ..errors import InputError
from ..params import ContextParams
from .interface import Ops

log = logging.getLogger(__name__)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or a quota of "max"
        return cores


def threads_per_rank(params: ContextParams) -> int:
    """As given, or else this machine's cores shared among the ranks that --local puts on it."""
    return params.threads or max(usable_cores() // (params.local or 1), 1)


def make_ops(backend: str | None, device: str, threads: int | None) -> Ops:
    threads = threads or usable_cores()
    if device == "cpu" and backend != "torch":
        if importlib.util.find_spec(f"{__package__}._native"):
            from .native import NativeOps

            return NativeOps(threads)
        missing = "the native kernels were not built; install a C compiler, then reinstall"
        if backend == "native":
            raise InputError(f"--backend native: {missing}")
        log.warning("running on the slower torch ops, because %s", missing)
    from .torch_ops import TorchOps

    return TorchOps(device, threads)
