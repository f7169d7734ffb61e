"""Codecs, the wire format and the links between ranks. Usable without a model."""

from pipeline.params import CommParams

from .wire import Message, recv_tensors, send_tensors

__all__ = ["CommParams", "Message", "recv_tensors", "send_tensors"]
