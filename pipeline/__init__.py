"""Run one language model across several machines. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .comm.codecs.datatypes import CodecContext, CodecOption, register_codec
from .errors import InputError, PipelineError, RingError, WireError
from .params import CommParams, ContextParams, SamplingParams

if TYPE_CHECKING:
    from .comm import recv_tensors, send_tensors
    from .comm.codecs.arrays import decode, encode, fit_statistics
    from .comm.dump import Activations, read_dump, read_dumps
    from .engine.api.engine import Conversation
    from .engine.api.generation import Generation
    from .engine.api.ring import Ring
    from .engine.output.tasks import Completion

__all__ = [
    "Activations",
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
    "decode",
    "encode",
    "fit_statistics",
    "read_dump",
    "read_dumps",
    "recv_tensors",
    "register_codec",
    "send_tensors",
]

# Imported on first use, so that --help and a bad flag need not wait for numpy.
_HOMES = {
    "Activations": ".comm.dump",
    "Completion": ".engine.output.tasks",
    "Conversation": ".engine.api.engine",
    "Generation": ".engine.api.generation",
    "Ring": ".engine.api.ring",
    "decode": ".comm.codecs.arrays",
    "encode": ".comm.codecs.arrays",
    "fit_statistics": ".comm.codecs.arrays",
    "read_dump": ".comm.dump",
    "read_dumps": ".comm.dump",
    "recv_tensors": ".comm",
    "send_tensors": ".comm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
