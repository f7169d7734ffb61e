"""The dense feed-forward part."""

from ...kernels.interface import Array
from ..config.feed_forward import MlpConfig
from ..loader import Loader


class GatedMlp:
    def __init__(self, load: Loader, layer: int, config: MlpConfig) -> None:
        hidden, inner, at = load.config.hidden, config.width, f"blk.{layer}.ffn_"
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        self._gate = load.matrix(f"{at}gate.weight", inner, hidden)
        self._up = load.matrix(f"{at}up.weight", inner, hidden)
        self._down = load.matrix(f"{at}down.weight", hidden, inner)

    def forward(self, x: Array) -> Array:
        return self._ops.gated_mlp(x, self._norm, self._gate, self._up, self._down)
