"""The one GPU that a process computes on: which it is, and how much of it is left after a fault."""

import gc
import importlib
import importlib.util
import logging
import os
import tempfile
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

from pipeline.errors import DeviceError, InputError, KernelError
from pipeline.params import ContextParams
from pipeline.system.gpus import likely_hosts

from .gpu.device import Device, DeviceInfo

log = logging.getLogger(__name__)

HOSTS = ("cuda", "opencl")
NO_GPU_VARIABLE = "PIPELINE_NO_GPU"
NOT_BUILT = "the native kernels were not built; install a C compiler, then reinstall"
_LEAST_SHARE = 1 / 4
_OPENING = threading.Lock()


class Gpu:
    """A GPU that this process has opened, which any thread may use."""

    def __init__(self, device: Device, lock_file: object, is_optional: bool) -> None:
        self.device, self.info = device, device.info
        self.is_optional = is_optional  # --device auto chose it, so the CPU may take over
        self.failure = ""  # why the process has given it up, if it has
        self._lock_file = lock_file  # tells other ranks that the device is in use
        self._share = 1.0  # of its memory, that a plan may count on

    def memory(self, with_held: bool = True) -> int:
        """The bytes that this process may fill, by default with those that it holds now."""
        gc.collect()  # what a failed load has left behind
        held = self.device.allocated()
        usable = int(self._share * (self.device.free_memory() + held))
        return usable if with_held else max(usable - held, 0)

    def retreat(self, error: DeviceError, may_shrink: bool) -> bool:
        """Use less of the device after this fault, or none. Whether that leaves a way to go on."""
        traceback.clear_frames(error.__traceback__)  # which hold its buffers
        reason = str(error).removesuffix(".")
        if self.failure:
            return True
        if may_shrink and not isinstance(error, KernelError) and self._can_shrink():
            self._share /= 2
            log.warning("%s; going on with half as much of %s", reason, self.info.name)
            return True
        if self.is_optional:
            self.failure = reason
            log.warning("%s; going on with the CPU", reason)
        return self.is_optional

    def _can_shrink(self) -> bool:
        """A device that still answers has only run out of memory."""
        try:
            self.device.wait()
        except DeviceError:
            return False
        return self._share > _LEAST_SHARE


def gpu_of(params: ContextParams) -> Gpu | None:
    """None if the rank was to run on the CPU from the start. InputError if its device is absent."""
    if params.device == "cpu" or (params.device == "auto" and params.backend):
        return None
    with _OPENING:
        return _open(params.device, params.uses_torch)


def working_gpu(params: ContextParams) -> Gpu | None:
    gpu = gpu_of(params)
    return None if gpu is None or gpu.failure else gpu


def has_native_ops() -> bool:
    return importlib.util.find_spec(f"{__package__}._native") is not None


def require_torch(reason: str) -> None:
    """Raise InputError, with the command that installs torch, if it is missing."""
    if importlib.util.find_spec("torch") is None:
        raise InputError(f"{reason} needs an extra: pip install 'pipeline-run[torch]'")


def host_module(host: str) -> Any:
    """The module for `cuda` or `opencl`, which has `devices()` and `open_device(index)`."""
    if not has_native_ops():
        raise InputError(f"a GPU is checked against the CPU, but {NOT_BUILT}")
    return importlib.import_module(f"{__package__}.gpu.{host}")


def _preferred(devices: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Cards if there are any, or else GPUs in the CPU's memory, or else CPUs. Largest first."""
    best = min(((one.is_cpu, one.shares_memory) for one in devices), default=None)
    chosen = [one for one in devices if (one.is_cpu, one.shares_memory) == best]
    return sorted(chosen, key=lambda one: -round(one.memory / (1 << 30)))


def auto_choices() -> tuple[list[DeviceInfo], str]:
    """The GPUs that --device auto takes in turn. If there seem to be some that it cannot, why."""
    problem = ""
    for host in () if os.environ.get(NO_GPU_VARIABLE) else likely_hosts():
        try:
            if found := [one for one in host_module(host).devices() if not one.is_cpu]:
                return _preferred(found), ""
        except (InputError, DeviceError) as error:
            problem = problem or str(error)
    return [], problem


@cache
def _open(name: str, with_torch: bool) -> Gpu | None:
    if name == "auto":
        return _open_any()
    kind, _, number = name.partition(":")
    try:
        if with_torch:
            require_torch("this device" if kind == "mps" else "--backend torch")
            from .torch_ops.devices import TorchHost

            host: Any = TorchHost(name)
        else:
            host = host_module(kind)
        devices = host.devices()
    except InputError as error:
        raise InputError(f"--device {name}: {error}") from None
    named = [one for one in devices if number and one.name == f"{kind}:{int(number)}"]
    if not (choices := named if number else _preferred(devices)):
        present = ", ".join(f"{one.name} ({one.model})" for one in devices) or "none"
        raise InputError(f"--device {name} is not there. Of its kind, this machine has {present}.")
    return _open_least_used(host, choices, is_optional=False)


def _open_any() -> Gpu | None:
    choices, problem = auto_choices()
    if problem:
        log.info("this machine seems to have a GPU, but its CPU does the work: %s", problem)
    if not choices:
        return None
    try:
        gpu = _open_least_used(host_module(choices[0].name.partition(":")[0]), choices, True)
    except (InputError, DeviceError) as error:
        log.warning("%s; going on with the CPU", str(error).removesuffix("."))
        return None
    log.info("computing on %s, %s", gpu.info.name, gpu.info.model)
    return gpu


def _open_least_used(host: Any, choices: list[DeviceInfo], is_optional: bool) -> Gpu:
    info, lock_file = _lock_least_used(choices)
    return Gpu(host.open_device(int(info.name.partition(":")[2] or 0)), lock_file, is_optional)


def _lock_least_used(choices: list[DeviceInfo]) -> tuple[DeviceInfo, object]:
    """The first device with the fewest of this user's ranks on it, and a lock that says so.

    Ranks need no messages for this, whoever started them, and the system frees the lock at exit.
    """
    from filelock import FileLock, Timeout

    try:
        for turn in count():
            for info in choices:
                key = sha256(f"{Path.home()} {info.identity} {turn}".encode()).hexdigest()[:24]
                file = Path(tempfile.gettempdir(), f"pipeline-run-gpu-{key}.lock")
                with suppress(Timeout):
                    (lock := FileLock(file, 0, thread_local=False)).acquire()
                    return info, lock
    except (OSError, RuntimeError) as error:
        log.warning("ranks on this machine may all take %s: %s", choices[0].name, error)
    return choices[0], None
