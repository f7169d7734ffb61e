"""Which ops a rank gets for its flags. Only the chosen backend is imported."""

import logging

from pipeline.errors import InputError
from pipeline.params import ContextParams
from pipeline.system.topology import usable_cores

from .gpus import NOT_BUILT, Gpu, has_native_ops, require_torch, working_gpu
from .interface import Ops

log = logging.getLogger(__name__)

_DRAFT_SHARE = 1 / 4  # of a GPU's memory


def threads_per_rank(params: ContextParams) -> int:
    """As given, or else this machine's cores shared among the ranks that --local puts on it."""
    return params.threads or max(usable_cores() // (params.local or 1), 1)


def draft_fits_gpu(params: ContextParams, size: int) -> bool:
    """Whether a draft model of so many bytes goes on the head's GPU, and not on its CPU."""
    gpu = working_gpu(params)
    return gpu is not None and size <= _DRAFT_SHARE * gpu.info.memory


def gpu_ops(gpu: Gpu, params: ContextParams) -> Ops:
    if params.uses_torch:
        from .torch_ops import TorchOps

        return TorchOps(gpu.info.name, params.threads or usable_cores())
    from .gpu.ops import GpuOps

    return GpuOps(gpu.device)


def cpu_ops(backend: str | None, threads: int | None) -> Ops:
    threads = threads or usable_cores()
    if backend == "torch":
        require_torch("--backend torch")
    elif has_native_ops():
        from .native import NativeOps

        return NativeOps(threads)
    elif backend == "native":
        raise InputError(f"--backend native: {NOT_BUILT}")
    else:
        require_torch(f"{NOT_BUILT}. Running without them")
        log.warning("running on the slower torch ops, because %s", NOT_BUILT)
    from .torch_ops import TorchOps

    return TorchOps("cpu", threads)
