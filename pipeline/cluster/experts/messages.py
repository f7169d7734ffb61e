"""What a rank and its expert peer say to each other, and the checks on it."""

from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.comm.codecs.payloads import MAX_VALUES
from pipeline.comm.wire import Message, field
from pipeline.errors import WireError
from pipeline.kernels.interface import Floats
from pipeline.model.config import ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import subtrees
from pipeline.params import CommParams

MAX_SUBTREES = 8  # in one job
_MAX_ROWS = 4096


class ExpertTag(StrEnum):
    """Each is answered under the same tag, or refused."""

    ATTACH = "experts_attach"
    HOLD = "experts_hold"
    RUN = "experts_run"
    DETACH = "experts_detach"


def most_rows(hidden: int) -> int:
    """In one job, so that its answer fits a message."""
    return min(_MAX_ROWS, MAX_VALUES // (MAX_SUBTREES * hidden))


def coding(comm: CommParams) -> CommParams | None:
    """What to pass to the wire, which checks anything but None anew for each message."""
    return None if comm == CommParams() else comm


def experts_of(config: ModelConfig, layer: int) -> ExpertsConfig:
    part = config.blocks[layer].feed_forward if 0 <= layer < config.layers else None
    if not isinstance(part, ExpertsConfig):
        raise WireError(f"the model has no experts in a layer {layer}")
    return part


class Job(NamedTuple):
    """Some tokens in one layer. The answer is their partial sums, `[subtrees, rows, hidden]`."""

    layer: int
    subtrees: tuple[range, ...]
    h: Floats  # [rows, hidden]
    ids: NDArray[np.int32]  # [rows, used], with the experts that others run
    weights: Floats  # [rows, used]

    def meta(self) -> dict[str, Any]:
        """All but `h`. The routes are here so that no codec touches them."""
        return {
            "layer": self.layer,
            "subtrees": [(subtree.start, subtree.stop) for subtree in self.subtrees],
            "ids": self.ids.astype("<i4", copy=False).tobytes(),
            "weights": self.weights.astype("<f4", copy=False).tobytes(),
        }

    @classmethod
    def parse(cls, message: Message, config: ModelConfig, held: dict[int, range]) -> Self:
        meta, h = message.meta, message.tensors.get("h")
        if (layer := field(meta, "layer", int)) not in held:
            raise WireError(f"this peer holds no experts of layer {layer}")
        if h is None or h.shape[1:] != (config.hidden,) or not 0 < len(h) <= most_rows(h.shape[1]):
            raise WireError(f"a job has 1 to {most_rows(config.hidden)} rows of {config.hidden}")
        experts, own = experts_of(config, layer), held[layer]
        shape = len(h), experts.used
        raw = field(meta, "ids", bytes), field(meta, "weights", bytes)
        if not len(raw[0]) == len(raw[1]) == 4 * shape[0] * shape[1]:
            raise WireError(f"a job needs {experts.used} ids and weights for each row")
        ids = np.frombuffer(raw[0], "<i4").astype(np.int32).reshape(shape)
        weights = np.frombuffer(raw[1], "<f4").astype(np.float32).reshape(shape)
        if ids.min() < 0 or ids.max() >= experts.count or (ids[:, 1:] <= ids[:, :-1]).any():
            raise WireError(f"a row's experts must ascend, from 0 to {experts.count - 1}")
        asked = tuple(range(*pair) for pair in records(meta, "subtrees", 2, MAX_SUBTREES))
        for subtree in asked:
            if not own.start <= subtree.start < subtree.stop <= own.stop:
                raise WireError(f"this peer holds only experts {own.start} to {own.stop - 1}")
            if subtrees(subtree, experts.count) != [subtree]:
                raise WireError(f"experts {subtree.start} to {subtree.stop - 1} are no subtree")
        if any(left.stop > right.start for left, right in pairwise(asked)):
            raise WireError("a job's subtrees must ascend")
        return cls(layer, asked, h, ids, weights)


def records(meta: dict[str, Any], key: str, size: int, most: int) -> list[list[int]]:
    found: list[Any] = field(meta, key, list)
    if not 0 < len(found) <= most or not all(
        type(record) is list and list(map(type, record)) == [int] * size for record in found
    ):
        raise WireError(f"the header's {key!r} must be 1 to {most} lists of {size} whole numbers")
    return found
