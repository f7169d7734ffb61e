"""Mixtures of experts: choosing them, and running those chosen."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from .base import Array, Mlp

ExpertSet: TypeAlias = Any  # one layer's experts; the backend's

MAX_EXPERTS = 4096
MAX_USED = 64  # experts for one token, and groups


class Routing(NamedTuple):
    """Each token takes the `used` experts of highest merit, which is score plus `choice_bias`."""

    experts: int
    used: int
    sigmoid: bool = False  # a score is its logit's sigmoid, and otherwise its softmax
    normalise: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this, to give the weights
    groups: int = 1  # of consecutive experts. A group's merit is the sum of its two best
    groups_used: int = 1
    choice_bias: Array | None = None


class Routes(NamedTuple):
    """Both are `[tokens, used]`, and belong to the backend. A token's ids ascend."""

    ids: Any
    weights: Array


class ExpertBiases(NamedTuple):
    """Each is `[experts, rows]`."""

    gate: Array | None = None
    up: Array | None = None
    down: Array | None = None


class ExpertOps(Protocol):
    def route(self, logits: Array, routing: Routing) -> Routes:
        """A NaN among a token's logits makes its weights NaN."""

    def expert_set(self, experts: Sequence[Mlp], biases: ExpertBiases) -> ExpertSet:
        """The experts must be alike in shape, types and activation."""

    def run_experts(self, x: Array, experts: ExpertSet, routes: Routes, add_to: Array) -> Array:
        """`add_to` plus each token's weighted sum of its experts' outputs. May reuse `add_to`.

        On the native ops the sum follows the binary tree over expert ids. So the experts of one
        subtree could be summed elsewhere, and the result would not change by a bit.
        """
