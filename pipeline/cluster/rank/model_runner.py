"""What one rank holds of the model. The head and the workers all load their part this way."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing

from pipeline.batch import Batch
from pipeline.cluster.experts.peers import Peers
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import LocalStores
from pipeline.model.shard import Backends, ModelShard
from pipeline.params import ContextParams
from pipeline.placement import Assignment

log = logging.getLogger(__name__)


class ModelRunner:
    """Belongs to the computing thread. `check` may raise to end the load."""

    stores: LocalStores
    peers: Peers
    shard: ModelShard

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        backends: Backends,
        assignment: Assignment,
        check: Callable[[], None],
        reuse: "ModelRunner | None" = None,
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
                stack.callback(reuse.shard.close)  # which the new share does, unless this fails
                reuse.peers.close()
                reuse.stores.close()
            layers, before = assignment.layers, reuse.peers if reuse else None
            on_gpu = layers[: assignment.gpu_experts or 0]
            self.stores = hold(closing(LocalStores(params, assignment.expert_budget, on_gpu)))
            self.peers = hold(closing(Peers(params, checkpoint, layers, self.stores, before)))
            self.shard = ModelShard(
                *(checkpoint, backends, assignment, params.quant, params.cache_type),
                check,
                stores=self.peers,
                reuse=reuse.shard if reuse else None,
            )
            stack.callback(self.shard.close)
            self.chunk_tokens = self.shard.chunk_tokens
            self.stores.prepare()
            self.peers.await_start(check)
            self.close = stack.pop_all().close  # frees the weights

    def forward(self, batch: Batch, x: Floats) -> tuple[Batch, Floats]:
        """The batch as it is to travel on, and this rank's output."""
        return self.peers.forward(batch, x, self.shard.forward)

    def forward_all(
        self, waiting: Sequence[tuple[Batch, Floats]]
    ) -> Iterator[tuple[Batch, Floats]]:
        """The same for all that wait, so that one read of a streamed layer serves them."""
        if self.peers.links:  # which are told of one batch at a time
            return (self.forward(*work) for work in waiting)
        return self.shard.forward_all(waiting)
