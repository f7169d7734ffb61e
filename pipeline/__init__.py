"""Run one language model across several machines. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .comm.codecs.datatypes import CodecContext, CodecOption, register_codec
from .errors import InputError, PipelineError, RingError, WireError
from .params import CommParams, ContextParams, SamplingParams

if TYPE_CHECKING:
    from .comm import recv_tensors, send_tensors
    from .comm.dump import read_dump
    from .engine.api.engine import Conversation
    from .engine.api.generation import Generation
    from .engine.api.ring import Ring
    from .engine.output.tasks import Completion

__all__ = [
    "CodecContext",
    "CodecOption",
    "CommParams",
    "Completion",
    "ContextParams",
    "Conversation",
    "Generation",
    "InputError",
    "PipelineError",
    "Ring",
    "RingError",
    "SamplingParams",
    "WireError",
    "read_dump",
    "recv_tensors",
    "register_codec",
    "send_tensors",
]

# Imported on first use, so that --help and a bad flag need not wait for numpy.
_HOMES = {
    "Completion": ".engine.output.tasks",
    "Conversation": ".engine.api.engine",
    "Generation": ".engine.api.generation",
    "Ring": ".engine.api.ring",
    "read_dump": ".comm.dump",
    "recv_tensors": ".comm",
    "send_tensors": ".comm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
