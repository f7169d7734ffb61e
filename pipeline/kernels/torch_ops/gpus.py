"""The GPUs that torch sees, and their memory, in the form that our own hosts give."""

import torch

from pipeline.kernels.gpu.device import DeviceInfo

from .devices import find_device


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
