"""A GPU's own memory."""

import torch

from .devices import find_device


def free_on_device(name: str) -> int:
    """Bytes that this process could hold there, those that it holds now included."""
    device = find_device(name)
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory())
    return int(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))


def release_unused(name: str) -> None:
    if name.startswith("cuda"):
        torch.cuda.empty_cache()
