"""What the planner must leave free on the head."""

from pipeline.model.checkpoint import open_checkpoint
from pipeline.params import ContextParams

from .small_model import memory_needed


def draft_memory(params: ContextParams) -> int:
    """Bytes of the draft model and its cache, if there is one."""
    if not params.draft_model:
        return 0
    return sum(memory_needed(open_checkpoint(params.draft_model), params))
