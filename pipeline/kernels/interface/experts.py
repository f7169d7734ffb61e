"""Mixtures of experts: choosing them, and running those chosen."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .base import Array, Floats, Matrix, Mlp, StoredMatrix

Ids: TypeAlias = NDArray[np.int32]
ExpertSet: TypeAlias = Any  # one layer's experts; the backend's

MAX_EXPERTS = 4096
MAX_USED = 64  # experts for one token, and groups


class Routing(NamedTuple):
    """A router's rule: a token takes the `used` experts of most merit, score plus `choice_bias`."""

    experts: int
    used: int
    sigmoid: bool = False  # a score is its logit's sigmoid, and otherwise its softmax
    normalise: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this, to give the weights
    groups: int = 1  # of consecutive experts. A group's merit is the sum of its two best
    groups_used: int = 1
    choice_bias: Array | None = None


class Routes(NamedTuple):
    """Each token's experts, ascending, and their weights: the backend's `[tokens, used]` arrays."""

    ids: Any
    weights: Array


class ExpertBiases(NamedTuple):
    """The biases of a layer's experts. Each is `[experts, rows]`."""

    gate: Array | None = None
    up: Array | None = None
    down: Array | None = None


class Mixture(Protocol):
    """`run_experts` in steps, for experts that are not all in memory at once."""

    def add(self, experts: ExpertSet) -> None:
        """Run those of these that are chosen. Their memory may then be filled anew."""

    def finish(self, add_to: Array) -> Array:
        """Once each chosen expert was added. The order in which they were changes no bit."""


class ExpertOps(Protocol):
    """A backend's ops for mixtures of experts."""

    def prepare_experts(self, like: Matrix | StoredMatrix) -> None:
        """As `prepare`, for routing and for experts of this matrix's type."""

    def route(self, logits: Array, routing: Routing) -> Routes:
        """A NaN among a token's logits makes its weights NaN."""

    def download_ids(self, routes: Routes) -> Ids:
        """For stores that read experts from disk or send them work. It makes a GPU wait."""

    def upload_routes(self, ids: Ids, weights: Floats) -> Routes: ...

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> ExpertSet:
        """By id, with None for those not held. The rest are alike in shape, types and
        activation, and lie in one Memory."""

    def run_experts(
        self, x: Array, experts: ExpertSet, routes: Routes, add_to: Array, only: range | None = None
    ) -> Array:
        """`add_to` plus each token's weighted sum of its experts' outputs. May reuse `add_to`.

        Experts whose ids are not in `only` are left out. The sum follows the binary tree over
        ids. So those of a subtree can be summed elsewhere, and the result does not change by a bit.
        """

    def mixture(self, x: Array, routes: Routes, only: range | None = None) -> Mixture:
        """Until it is finished or dropped, no other experts may run on these ops."""
