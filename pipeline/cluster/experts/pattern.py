"""Which layers' experts --combined-ot-pattern gives to which peers."""

import re

from pipeline.errors import InputError
from pipeline.model.config import ModelConfig
from pipeline.model.files.weights import some_of
from pipeline.params import ContextParams

EVERY_EXPERT = r"ffn_.*_exps"
_ROUTED = re.compile(r"blk\.\d+\.ffn_(gate|up|down)_exps\.(weight|bias)")


def expert_tensors(config: ModelConfig, layer: int) -> list[str]:
    """A layer's routed experts, with their biases. Empty for a dense layer."""
    return [name for name in config.layer_tensors(layer) if _ROUTED.fullmatch(name)]


def patterns_of(params: ContextParams) -> dict[str, str]:
    """Each expert peer's pattern."""
    patterns = params.combined_ot_pattern or (EVERY_EXPERT,)
    return {peer: patterns[i % len(patterns)] for i, peer in enumerate(params.expert_peers)}


def place_experts(params: ContextParams, config: ModelConfig) -> dict[int, tuple[str, ...]]:
    """The peers of each layer that has any. Raises InputError for a pattern that cannot be met."""
    patterns = patterns_of(params)
    layers = {pattern: _layers(pattern, config) for pattern in patterns.values()}
    return {
        layer: tuple(peer for peer, pattern in patterns.items() if layer in layers[pattern])
        for layer in sorted(set().union(*layers.values()))
    }


def _layers(pattern: str, config: ModelConfig) -> set[int]:
    search = re.compile(pattern).search
    names = [name for layer in range(config.layers) for name in config.layer_tensors(layer)]
    names += config.end_tensors()
    taken = [name for name in names if search(name) or search(name.rpartition(".")[0])]
    if others := [name for name in taken if not _ROUTED.fullmatch(name)]:
        raise InputError(
            f"--combined-ot-pattern '{pattern}' takes tensors that are not routed experts: "
            f"{some_of(others)}. Only routed experts can go to a peer, as with '{EVERY_EXPERT}'; "
            "for whole layers use --combined-split-mode layer."
        )
    layers = {int(name.split(".")[1]) for name in taken}
    for layer in sorted(layers):
        # A bias goes wherever its matrix does, so a pattern need not name it.
        parts = expert_tensors(config, layer)
        if left := [name for name in parts if name.endswith(".weight") and name not in taken]:
            raise InputError(
                f"--combined-ot-pattern '{pattern}' takes only part of an expert: "
                f"{some_of([name for name in parts if name in taken])} without {some_of(left)}. "
                f"An expert's gate, up and down run together; match all three, as with "
                f"'{EVERY_EXPERT}'."
            )
    return layers
