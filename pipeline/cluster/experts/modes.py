"""Whether a request ran combined or solo, from the flags that ranks add to `Batch.peer_use`."""

from pipeline.params import ContextParams
from pipeline.params.ring import COMBINED, SOLO

USED = 1  # a peer ran some of the batch's experts
MISSED = 2  # a rank has peers, and had to do without any of them


def applied_mode(params: ContextParams, flags: int) -> str:
    """`flags` are those of all a request's batches. A request that ever fell back ran solo."""
    return COMBINED if params.is_layer_mode or flags == USED else SOLO
