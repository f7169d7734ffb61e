"""Torch's devices: finding one by name, its memory, and the two ways in which data crosses."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.errors import InputError
from pipeline.kernels.gpu.device import DeviceInfo


def find_device(name: str) -> torch.device:
    """The device called `name`. Looking for it opens no context on any GPU."""
    match = re.fullmatch(r"cpu|mps|cuda(?::([0-9]+))?", name.strip().lower())
    if match is None:
        raise InputError(f"unknown device {name!r}: use cpu, cuda, cuda:N or mps")
    if match[0] == "cpu":
        return torch.device("cpu")
    if match[0] == "mps":
        if why := _why_no_mps():
            raise InputError(f"cannot use device mps: {why}")
        return torch.device("mps")
    index = int(match[1] or 0)
    if why := _why_no_cuda(index):
        raise InputError(f"cannot use device cuda:{index}: {why}")
    return torch.device("cuda", index)


def _why_no_mps() -> str | None:
    if not torch.backends.mps.is_built():
        return f"torch {torch.__version__} was built without MPS, which needs a Mac"
    if not torch.backends.mps.is_available():
        return "this Mac has no Metal GPU, or its macOS is too old for this torch"
    return None


def _why_no_cuda(index: int) -> str | None:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    count = torch.cuda.device_count()
    if count == 0:
        return "torch sees no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    if index >= count:
        present = "1 GPU, cuda:0" if count == 1 else f"{count} GPUs, cuda:0 to cuda:{count - 1}"
        return f"torch sees only {present}"
    return None


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """A private copy of `values`, which may be read-only or strided."""
    return torch.from_numpy(np.array(values, order="C")).to(device)


def to_host(values: Tensor) -> NDArray[Any]:
    return values.cpu().numpy()


def row_index(rows: Sequence[int], count: int, device: torch.device) -> Tensor:
    """`rows` as an index. Checked here, since on a GPU a bad one spoils the whole context."""
    index = np.asarray(rows, dtype=np.int64)
    outside = index[(index < 0) | (index >= count)]
    if outside.size:
        raise InputError(f"row {outside[0]} is out of range: there are {count} rows")
    return to_device(index, device)


class TorchHost:
    """Lists and opens torch's GPUs, for a --device of `mps`, `cuda` or `cuda:N`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def devices(self) -> list[DeviceInfo]:
        driver = f"torch {torch.__version__}"
        if find_device(self._name).type == "mps":
            memory = int(torch.mps.recommended_max_memory())
            return [DeviceInfo("mps", "Apple GPU", driver, "mps", memory, shares_memory=True)]
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [
            DeviceInfo(f"cuda:{index}", card.name, driver, str(card.uuid), card.total_memory)
            for index, card in enumerate(cards)
        ]

    def open_device(self, index: int) -> "TorchGpu":
        return TorchGpu(self.devices()[index])


class TorchGpu:
    """One of torch's GPUs, as far as the planner asks about its memory."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info

    def free_memory(self) -> int:
        if self.info.name == "mps":
            return max(self.info.memory - self.allocated(), 0)
        return int(torch.cuda.mem_get_info(self.info.name)[0])

    def allocated(self) -> int:
        """Bytes in tensors, and in torch's cache for its next ones."""
        if self.info.name == "mps":
            return int(torch.mps.driver_allocated_memory())
        return int(torch.cuda.memory_reserved(self.info.name))
