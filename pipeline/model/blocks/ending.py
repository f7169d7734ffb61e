"""What follows a layer's feed-forward part in Gemma 4."""

from pipeline.kernels.interface import Activation, Array, Norm
from pipeline.model.config.ending import LAYER_EMBEDDINGS, EndingConfig
from pipeline.model.experts import StoreMaker
from pipeline.model.loader import Loader
from pipeline.model.table import Table

from .base import FeedForward, StepValues, load_feed_forward

_EMBEDDING = "embedding"


class Ending(FeedForward):
    """Scales the residual stream."""

    def __init__(self, load: Loader, layer: int) -> None:
        self._ops = load.ops
        [self._scale] = load.floats(f"blk.{layer}.layer_output_scale.weight").tolist()

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        return self._ops.combine(add_to, None, "sum", self._scale)


class EndingWithInput(Ending):
    """First adds the layer's own input for the token, behind a gate."""

    def __init__(self, load: Loader, layer: int, config: EndingConfig) -> None:
        super().__init__(load, layer)
        at, hidden, width = f"blk.{layer}.", load.config.hidden, config.width
        table, start = Table(load, LAYER_EMBEDDINGS), config.layer * width
        self.inputs = {
            LAYER_EMBEDDINGS: lambda batch, x: table.rows(batch.ids) * width**0.5,
            _EMBEDDING: lambda batch, x: x[:, -hidden:].copy(),
        }
        self._columns, self._shrink = (start, start + width), hidden**-0.5
        self._projection = (load.matrix(f"{at}per_layer_model_proj.weight", width, hidden),)
        self._input_norm: Norm = load.norm(f"{at}per_layer_proj_norm.weight", width)
        self._gate = (load.matrix(f"{at}inp_gate.weight", width, hidden),)
        self._down = (load.matrix(f"{at}proj.weight", hidden, width),)
        self._post_norm = load.norm(f"{at}post_norm.weight", hidden)
        load.ops.prepare(self._projection, self._gate, self._down)

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        ops = self._ops
        projected = ops.linear(step.inputs[_EMBEDDING], self._projection, scale=self._shrink)
        looked_up = ops.columns(step.inputs[LAYER_EMBEDDINGS], *self._columns)
        own = ops.add_normed(looked_up, projected, self._input_norm)
        gated = ops.combine(ops.linear(x, self._gate), own, Activation("gelu_tanh"), 0.5**0.5)
        add_to = ops.add_normed(add_to, ops.linear(gated, self._down), self._post_norm)
        return super().forward(x, add_to, step)


@load_feed_forward.register
def _load(config: EndingConfig, load: Loader, layer: int, stores: StoreMaker) -> FeedForward:
    return EndingWithInput(load, layer, config) if config.width else Ending(load, layer)
