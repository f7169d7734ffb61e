"""The shape of a layer's feed-forward part."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MlpConfig:
    width: int

    def tensors(self, hidden: int) -> dict[str, tuple[int, ...]]:
        return {
            "ffn_norm.weight": (hidden,),
            "ffn_gate.weight": (self.width, hidden),
            "ffn_up.weight": (self.width, hidden),
            "ffn_down.weight": (hidden, self.width),
        }
