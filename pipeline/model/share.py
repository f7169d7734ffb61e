"""One rank's share of the model: its stages, on the devices that its flags name, and state."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from ..batch import Batch
from ..errors import RingError
from ..kernels.choose import make_ops
from ..kernels.interface import Floats, Ops
from ..params import ContextParams
from ..placement import Assignment
from .blocks import StoreMaker
from .checkpoint import Checkpoint
from .ends import Ends
from .loader import Loader
from .stage import Stage
from .state.sequences import Sequences, load_all


class Backends:
    """A rank's ops. Making this fails at once if the device is not there."""

    def __init__(self, params: ContextParams) -> None:
        self._params = params
        self.device = make_ops(params.backend, params.device, params.threads)

    @cached_property
    def _cpu(self) -> Ops:
        return make_ops(None, "cpu", self._params.threads)

    def assign(self, layers: Sequence[int]) -> dict[int, Ops]:
        """--gpu-layers of the layers on the device, and the rest on the CPU."""
        first = set(layers[: self._params.gpu_layers])
        return {layer: self.device if layer in first else self._cpu for layer in layers}


class _Lap:
    """A window of layers. Laps keep their states apart, since each is at another batch."""

    def __init__(self, window: range, stages: list[Stage]) -> None:
        self._name = f"layers {window.start} to {window.stop - 1}"
        self._stages = stages
        self.sequences = Sequences(
            window, lambda: [state for stage in stages for state in stage.new_states()]
        )

    def forward(self, batch: Batch, x: Floats) -> Floats:
        states, first = self.sequences.begin(batch), 0
        for stage in self._stages if batch.spans else ():
            x = stage.forward(batch, x, [layers[first : first + stage.depth] for layers in states])
            first += stage.depth
        self.sequences.finish(batch)
        require_finite(x, self._name)
        return x


class Share:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backends: Backends,
        layers: range | Assignment,
        quant: str | None,
        cache_type: str,
        check: Callable[[], None] = lambda: None,
        context: int = 0,
        *,
        stores: StoreMaker | None = None,
    ) -> None:
        """`context` is the ring's -c, which some ropes depend on; 0 for the model's own."""
        assignment = Assignment((layers,)) if isinstance(layers, range) else layers
        self.windows = assignment.windows
        ops_of = backends.assign(assignment.layers)
        self._loaders = {
            ops: Loader(checkpoint, ops, quant, check, context=context)
            for ops in dict.fromkeys(ops_of.values())
        }
        self.backend = "+".join(ops.backend for ops in self._loaders)
        self.isa = "+".join(ops.isa for ops in self._loaders)
        self._laps = []
        for window in self.windows:
            parts = [(ops, list(part)) for ops, part in groupby(window, ops_of.__getitem__)]
            stages = [
                Stage(self._loaders[ops], range(part[0], part[-1] + 1), cache_type, stores)
                for ops, part in parts
            ]
            self._laps.append(_Lap(window, stages))
        self._peak_cache_bytes = 0

    @property
    def laps(self) -> int:
        return len(self.windows)

    def load_ends(self) -> Ends:
        """The embedding and output matrix, which go where the last of these layers went."""
        return Ends(list(self._loaders.values())[-1])

    @property
    def weight_bytes(self) -> int:
        return sum(load.bytes for load in self._loaders.values())

    @property
    def cache_bytes(self) -> int:
        return sum(lap.sequences.size for lap in self._laps)

    def peak_cache_bytes(self) -> int:
        self._peak_cache_bytes = max(self._peak_cache_bytes, self.cache_bytes)
        return self._peak_cache_bytes

    def forget_all(self) -> None:
        self._peak_cache_bytes = 0
        for lap in self._laps:
            lap.sequences.clear()

    def dump(self, sequence: int) -> dict[int, bytes]:
        """A sequence's state by layer number, which any split and any backend can load.

        No batch of the sequence may be between its laps.
        """
        return dict(pair for lap in self._laps for pair in lap.sequences.dump(sequence).items())

    def load(self, sequence: int, dumps: Mapping[int, bytes]) -> int:
        """Replace a sequence from the dumps of these layers, and return its length."""
        return load_all([lap.sequences for lap in self._laps], sequence, dumps)

    def forward(self, batch: Batch, x: Floats) -> Floats:
        """Run the window of the batch's lap. Even a batch with no spans must go through each."""
        if batch.released:
            self.peak_cache_bytes()
        return self._laps[batch.lap].forward(batch, x)

    def close(self) -> None:
        """Free the layers."""
        self._laps.clear()


def require_finite(values: Floats, source: str) -> None:
    if not np.isfinite(values).all():
        raise RingError(f"{source} produced a NaN or an infinity. The weights may be damaged.")
