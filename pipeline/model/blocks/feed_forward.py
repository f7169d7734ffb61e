"""The dense feed-forward part."""

from pipeline.kernels.interface import Array
from pipeline.kernels.interface.base import Activation, Mlp
from pipeline.model.config.feed_forward import MlpConfig
from pipeline.model.loader import Loader


def load_mlp(load: Loader, layer: int, width: int, activation: Activation, suffix: str = "") -> Mlp:
    hidden, at = load.config.hidden, f"blk.{layer}.ffn_"
    mlp = Mlp(
        load.matrix(f"{at}gate{suffix}.weight", width, hidden),
        load.matrix(f"{at}up{suffix}.weight", width, hidden),
        load.matrix(f"{at}down{suffix}.weight", hidden, width),
        activation,
    )
    load.ops.prepare((mlp.gate, mlp.up), (mlp.down,))
    return mlp


class GatedMlp:
    """A layer's dense feed-forward part: gate, up and down."""

    stays_on_device = True

    def __init__(self, load: Loader, layer: int, config: MlpConfig) -> None:
        hidden, at = load.config.hidden, f"blk.{layer}."
        self._ops = load.ops
        self._norm = load.norm(f"{at}ffn_norm.weight", hidden)
        self._mlp = load_mlp(load, layer, config.width, Activation(config.activation))
        self._scale = config.residual_scale
        self._post_norm = None
        if config.post_norm:
            self._post_norm = load.norm(f"{at}post_ffw_norm.weight", hidden)

    def forward(self, x: Array) -> Array:
        ops = self._ops
        if self._post_norm:
            return ops.add_normed(x, ops.gated_mlp(x, self._mlp, self._norm, None), self._post_norm)
        return ops.gated_mlp(x, self._mlp, self._norm, x, self._scale)
