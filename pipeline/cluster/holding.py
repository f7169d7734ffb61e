"""What one rank holds of the model. The head and the workers all load their part this way."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing

from ..batch import Batch
from ..kernels.interface import Floats
from ..model.checkpoint import Checkpoint
from ..model.config.feed_forward import ExpertsConfig
from ..model.experts import LocalStores
from ..model.share import Backends, Share
from ..params import ContextParams
from ..placement import Assignment
from .experts.peers import Peers

log = logging.getLogger(__name__)


class Holding:
    """Belongs to the computing thread. `check` may raise to end the load."""

    stores: LocalStores
    peers: Peers
    share: Share

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        backends: Backends,
        assignment: Assignment,
        check: Callable[[], None],
        reuse: "Holding | None" = None,
    ) -> None:
        """`reuse`, of the same model and backends, is closed. What both need stays in memory."""
        self.assignment = assignment
        self.skipped_tokens = 0
        parts = [block.feed_forward for block in checkpoint.config.blocks]
        has_experts = any(isinstance(part, ExpertsConfig) for part in parts)
        if (params.expert_slots or params.expert_cache) and not has_experts:
            log.warning("the model has no routed experts, so a bound on them changes nothing")
        with ExitStack() as stack:
            hold = stack.enter_context
            if reuse:
                stack.callback(reuse.share.close)  # which the new share does, unless this fails
                reuse.peers.close()
                reuse.stores.close()
            layers, before = assignment.layers, reuse.peers if reuse else None
            on_gpu = layers[: assignment.gpu_experts or 0]
            self.stores = hold(closing(LocalStores(params, assignment.expert_budget, on_gpu)))
            self.peers = hold(closing(Peers(params, checkpoint, layers, self.stores, before)))
            self.share = Share(
                *(checkpoint, backends, assignment, params.quant, params.cache_type),
                check,
                stores=self.peers,
                reuse=reuse.share if reuse else None,
            )
            stack.callback(self.share.close)
            self.chunk_tokens = self.share.chunk_tokens
            self.stores.prepare()
            self.peers.await_start(check)
            self.close = stack.pop_all().close  # frees the weights

    def forward(self, batch: Batch, x: Floats) -> tuple[Batch, Floats]:
        """The batch as it is to travel on, and this rank's output."""
        return self.peers.forward(batch, x, self.share.forward)

    def forward_all(
        self, waiting: Sequence[tuple[Batch, Floats]]
    ) -> Iterator[tuple[Batch, Floats]]:
        """The same for all that wait, so that one read of a streamed layer serves them."""
        if self.peers.links:  # which are told of one batch at a time
            return (self.forward(*work) for work in waiting)
        return self.share.forward_all(waiting)
