"""The whole op set on a GPU."""

from .attention import GpuAttention
from .check import Checker
from .device import Device
from .experts import GpuExperts
from .recurrent import GpuRecurrent


class GpuOps(GpuAttention, GpuExperts, GpuRecurrent):
    """The GPU backend. If `checked`, each kernel is compared with the CPU before its first use."""

    def __init__(self, device: Device, checked: bool = True) -> None:
        check = Checker(device.info, lambda: GpuOps(device, checked=False)).require
        super().__init__(device, check if checked else lambda need: None)
