"""Which ops a rank gets for its flags. Only the chosen backend is imported."""

import importlib.util
import logging

from ..errors import InputError
from ..params import ContextParams
from ..system.processes import usable_cores
from .interface import Ops

log = logging.getLogger(__name__)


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
