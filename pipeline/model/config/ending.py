"""The shape of what follows a layer's feed-forward part in Gemma 4."""

from dataclasses import dataclass

from . import PartConfig, Shape

LAYER_EMBEDDINGS = "per_layer_token_embd.weight"


@dataclass(frozen=True)
class EndingConfig(PartConfig):
    """A learnt scale of the residual stream. Before it, a layer may take an input of its own: its
    columns of the token's row in a table, plus a projection of the token's embedding."""

    width: int = 0  # of that input; 0 if there is none
    vocabulary: int = 0  # the table's rows
    layers: int = 0  # that have columns in it
    layer: int = 0

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"layer_output_scale.weight": (1,)}
        if self.width:
            shapes |= {
                "per_layer_model_proj.weight": (self.width, hidden),
                "per_layer_proj_norm.weight": (self.width,),
                "inp_gate.weight": (self.width, hidden),
                "proj.weight": (hidden, self.width),
                "post_norm.weight": (hidden,),
            }
        return shapes

    def tables(self) -> dict[str, Shape]:
        return {LAYER_EMBEDDINGS: (self.vocabulary, self.layers * self.width)} if self.width else {}

    @property
    def is_possible(self) -> bool:
        return not self.width or self.layer < self.layers
