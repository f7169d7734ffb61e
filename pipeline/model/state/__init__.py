"""What layers remember of the sequences that pass through them."""

from .layer import LayerState
from .pages import KVState
from .recurrent import RecurrentState
from .sequences import Sequences

__all__ = ["KVState", "LayerState", "RecurrentState", "Sequences"]
