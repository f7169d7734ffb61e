"""One rank's share of the model: its stages, on the devices that its flags name, and state."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from ..batch import Batch
from ..errors import RingError
from ..kernels.choose import make_ops
from ..kernels.interface import Floats, Ops
from ..params import ContextParams
from .checkpoint import Checkpoint
from .ends import Ends
from .loader import Loader
from .stage import Stage
from .state import LayerState, Sequences


class Backends:
    """A rank's ops. Making this fails at once if the device is not there."""

    def __init__(self, params: ContextParams) -> None:
        self._params = params
        self.device = make_ops(params.backend, params.device, params.threads)

    @cached_property
    def _cpu(self) -> Ops:
        return make_ops(None, "cpu", self._params.threads)

    def divide(self, layers: range) -> list[tuple[Ops, range]]:
        """--gpu-layers of the layers on the device, and the rest on the CPU."""
        first = layers[: self._params.gpu_layers]
        parts = [(self.device, first)] if first else []
        return parts if first == layers else [*parts, (self._cpu, layers[len(first) :])]


class Share:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backends: Backends,
        layers: range,
        quant: str | None,
        cache_type: str,
        check: Callable[[], None] = lambda: None,
        context: int = 0,
    ) -> None:
        """`context` is the ring's -c, which some ropes depend on; 0 for the model's own."""
        parts = backends.divide(layers)
        self.layers = layers
        self.backend = "+".join(ops.backend for ops, _ in parts)
        self.isa = "+".join(ops.isa for ops, _ in parts)
        self._loaders = [Loader(checkpoint, ops, quant, check, context=context) for ops, _ in parts]
        self._stages = [
            Stage(load, part, cache_type)
            for load, (_, part) in zip(self._loaders, parts, strict=True)
        ]
        self._sequences = Sequences(layers, self._new_states)
        self._peak_cache_bytes = 0

    def load_ends(self) -> Ends:
        """The embedding and output matrix, which go where the last of these layers went."""
        return Ends(self._loaders[-1])

    @property
    def weight_bytes(self) -> int:
        return sum(load.bytes for load in self._loaders)

    @property
    def cache_bytes(self) -> int:
        return self._sequences.size

    def peak_cache_bytes(self) -> int:
        self._peak_cache_bytes = max(self._peak_cache_bytes, self.cache_bytes)
        return self._peak_cache_bytes

    def forget_all(self) -> None:
        self._peak_cache_bytes = 0
        self._sequences.clear()

    def dump(self, sequence: int) -> dict[int, bytes]:
        """A sequence's state by layer number, which any split and any backend can load."""
        return self._sequences.dump(sequence)

    def load(self, sequence: int, dumps: Mapping[int, bytes]) -> int:
        """Replace a sequence from the dumps of these layers, and return its length."""
        return self._sequences.load(sequence, dumps)

    def forward(self, batch: Batch, x: Floats) -> Floats:
        if batch.released:
            self.peak_cache_bytes()
        states, first = self._sequences.begin(batch), 0
        for stage in self._stages if batch.spans else ():
            x = stage.forward(batch, x, [layers[first : first + stage.depth] for layers in states])
            first += stage.depth
        self._sequences.finish(batch)
        require_finite(x, f"layers {self.layers.start} to {self.layers.stop - 1}")
        return x

    def _new_states(self) -> list[LayerState]:
        return [state for stage in self._stages for state in stage.new_states()]


def require_finite(values: Floats, source: str) -> None:
    if not np.isfinite(values).all():
        raise RingError(f"{source} produced a NaN or an infinity. The weights may be damaged.")
