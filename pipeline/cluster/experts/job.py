"""A job for an expert peer, and the checks that need the model's config."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.cluster.protocol import MAX_SUBTREES, ExpertsJob
from pipeline.comm.codecs.payloads import MAX_VALUES
from pipeline.errors import WireError
from pipeline.kernels.interface import Floats
from pipeline.model.config import ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import subtrees

_MAX_ROWS = 4096


def most_rows(hidden: int) -> int:
    """In one job, so that its answer fits a message."""
    return min(_MAX_ROWS, MAX_VALUES // (MAX_SUBTREES * hidden))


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

    def as_message(self, lease: int) -> ExpertsJob:
        """All but `h`, which travels as a tensor."""
        ids, weights = self.ids.astype("<i4", copy=False), self.weights.astype("<f4", copy=False)
        return ExpertsJob(lease, self.layer, self.subtrees, ids.tobytes(), weights.tobytes())

    @classmethod
    def checked(
        cls, sent: ExpertsJob, h: Floats | None, config: ModelConfig, held: dict[int, range]
    ) -> Self:
        """Raises WireError unless a peer that holds these experts can run the job."""
        if (layer := sent.layer) not in held:
            raise WireError(f"this peer holds no experts of layer {layer}")
        if h is None or h.shape[1:] != (config.hidden,) or not 0 < len(h) <= most_rows(h.shape[1]):
            raise WireError(f"a job has 1 to {most_rows(config.hidden)} rows of {config.hidden}")
        experts, own = experts_of(config, layer), held[layer]
        shape = len(h), experts.used
        if not len(sent.ids) == len(sent.weights) == 4 * shape[0] * shape[1]:
            raise WireError(f"a job needs {experts.used} ids and weights for each row")
        ids = np.frombuffer(sent.ids, "<i4").astype(np.int32).reshape(shape)
        weights = np.frombuffer(sent.weights, "<f4").astype(np.float32).reshape(shape)
        if ids.min() < 0 or ids.max() >= experts.count or (ids[:, 1:] <= ids[:, :-1]).any():
            raise WireError(f"a row's experts must ascend, from 0 to {experts.count - 1}")
        for subtree in sent.subtrees:
            if not own.start <= subtree.start < subtree.stop <= own.stop:
                raise WireError(f"this peer holds only experts {own.start} to {own.stop - 1}")
            if subtrees(subtree, experts.count) != [subtree]:
                raise WireError(f"experts {subtree.start} to {subtree.stop - 1} are no subtree")
        if any(left.stop > right.start for left, right in pairwise(sent.subtrees)):
            raise WireError("a job's subtrees must ascend")
        return cls(layer, sent.subtrees, h, ids, weights)
