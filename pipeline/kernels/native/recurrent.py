"""The recurrent scans on the native kernels."""

from .base import NativeBase


class NativeRecurrent(NativeBase):
    pass
