"""A layer's dense feed-forward part."""

from pipeline.kernels.interface import Activation, Array, Mlp
from pipeline.model.config.feed_forward import MlpConfig, mlp_shapes
from pipeline.model.experts import StoreMaker, mlp_of
from pipeline.model.loader import Loader

from .base import FeedForward, Output, Steps, StepValues, load_feed_forward


def load_mlp(load: Loader, layer: int, width: int, activation: Activation, suffix: str) -> Mlp:
    shapes = mlp_shapes(width, load.config.hidden, activation.kind).items()
    *first, down = (load.matrix(f"blk.{layer}.ffn_{n}{suffix}.weight", *size) for n, size in shapes)
    load.ops.prepare(first, (down,))
    return mlp_of([*first, down], activation)


class DenseMlp(FeedForward):
    """Gate, up and down."""

    def __init__(self, config: MlpConfig, load: Loader, layer: int, stores: StoreMaker) -> None:
        hidden, at = load.config.hidden, f"blk.{layer}."
        self._ops = load.ops
        self._norm = load.optional_norm(f"{at}ffn_norm.weight", hidden)
        self._mlp = load_mlp(
            load, layer, config.width, Activation(config.activation, config.clamp), ""
        )
        self._scale = config.residual_scale
        self._post_norm = post_norm = load.optional_norm(f"{at}post_ffw_norm.weight", hidden)
        if load.share:
            self._down = Output(load, config, f"{at}ffn_down", config.width, self._scale, post_norm)

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        ops = self._ops
        if self._post_norm:
            y = ops.gated_mlp(x, self._mlp, self._norm, None)
            return ops.add_normed(add_to, y, self._post_norm)
        return ops.gated_mlp(x, self._mlp, self._norm, add_to, self._scale)

    def forward_in_group(self, x: Array, add_to: Array, step: StepValues) -> Steps:
        return self._down.add_in_group(self._ops.gated(x, self._mlp, self._norm), add_to)


load_feed_forward.register(MlpConfig, DenseMlp)
