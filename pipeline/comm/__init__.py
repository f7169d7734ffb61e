"""Codecs, the wire format and the connections between ranks. Usable without a model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.params import CommParams

    from .wire import Message, recv_tensors, send_tensors

__all__ = ["CommParams", "Message", "recv_tensors", "send_tensors"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that checking --comm-datatype need not wait for numpy and zmq."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".wire", __name__), name)
