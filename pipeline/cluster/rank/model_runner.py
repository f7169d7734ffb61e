"""The model runner, which loads a rank's layers and runs them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from pipeline.batch import Batch
from pipeline.cluster.experts.peers import ExpertPeers
from pipeline.cluster.protocol import LinkCodec, PeerReport, Ready
from pipeline.errors import InputError
from pipeline.kernels.group import Group
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.embedding_and_lm_head import LmHead
from pipeline.model.expert_cache import LocalStores
from pipeline.model.shard import Backends, ModelShard, Work
from pipeline.options import flag
from pipeline.params import ContextParams
from pipeline.placement import Assignment
from pipeline.system.memory import rss

from .tensor_parallel import Leader

log = logging.getLogger(__name__)


class ModelRunner:
    """Owns a rank's weights for the life of the process, so that a new epoch or head reuses them.

    It belongs to the compute thread. Other threads may read `checkpoint` and `peer_reports`.
    """

    def __init__(self, params: ContextParams) -> None:
        self._backends = Backends(params)  # now, so that a bad --device fails now
        self.idle_rss = rss()
        self.checkpoint: Checkpoint | None = None
        self.assignment: Assignment | None = None  # None while nothing is loaded
        self.peers: ExpertPeers | None = None  # only with --rpc-engine
        self.leader: Leader | None = None  # while this rank leads a group
        self.lm_head: LmHead | None = None  # a worker's rows of the output matrix
        self.skipped_tokens = 0
        self._shard: ModelShard | None = None
        self._stores: LocalStores | None = None
        self._loaded = ExitStack()  # closing it frees the weights
        self._source: tuple[str, str | None, str] = "", None, ""  # what decides the weights' values
        self._check: Callable[[], None] | None = None

    @property
    def shard(self) -> ModelShard:
        if self._shard is None:
            raise RuntimeError("work came before the layers were loaded")
        return self._shard

    @property
    def cache_bytes(self) -> int:
        return self._shard.cache_bytes if self._shard else 0

    @property
    def model_hash(self) -> str:
        """As `load` was last given it."""
        return self._source[0]

    def ready(self) -> Ready:
        """What the loaded layers run on, and take."""
        return Ready(self.shard.chunk_tokens, self.shard.device, self.shard.weight_bytes)

    def expert_stats(self) -> dict[str, float]:
        return self._stores.stats() if self._stores else {}

    def peer_reports(self) -> list[PeerReport]:
        peers = self.peers
        return peers.report() if peers else []

    def load(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        model_hash: str,
        assignment: Assignment,
        check: Callable[[], None],
    ) -> bool:
        """Hold these layers, with empty caches. Returns False if they were loaded already.

        `check` may raise to end the load, and is not called afterwards.
        """
        if assignment.share and (name := params.bars_groups):
            raise InputError(f"this rank's {flag(name)} conflicts with --tensor-parallel")
        source = (model_hash, params.quant, params.cache_type)
        if (source, assignment) == (self._source, self.assignment):
            self.forget_all()
            return False
        if source != self._source:
            self.unload()  # freed before the new layers take their place
        self._check = check
        try:
            self._replace_layers(params, checkpoint, assignment)
        finally:
            self._check = None
        self.checkpoint, self.assignment, self._source = checkpoint, assignment, source
        self.skipped_tokens = 0
        return True

    def forward_all(self, waiting: Sequence[Work]) -> Iterator[Work]:
        """Run the layers on each batch. Yields the batch as it is to travel on, and the output."""
        shard, peers = self.shard, self.peers
        if peers and peers.links:  # a peer is told of one batch at a time
            return (peers.forward(batch, x, shard) for batch, x in waiting)
        if self.leader:
            return ((batch, self.forward(batch, x)) for batch, x in waiting)
        return shard.forward_all(waiting)

    def forward(self, batch: Batch, x: Floats) -> Floats:
        if self.leader:
            self.leader.announce(batch, x)
        return self.shard.forward(batch, x)

    def packs(self, assignment: Assignment) -> bool:
        """Whether all its layers would run on the ops that take rows in 8-bit blocks."""
        return all(
            ops.backend == "native" for ops in self._backends.assign(assignment).layers.values()
        )

    def join(self, group: Group, codec: LinkCodec) -> None:
        """Run the loaded layers with this group, until `forget_all`."""
        assert self.checkpoint
        assert self.assignment
        self.shard.join(group)
        if (share := self.assignment.share) and not share.member:
            self.leader = Leader(group, self.checkpoint.config, share, codec)

    def forget_all(self) -> None:
        """Free every sequence's state and leave any group, but keep the weights."""
        self.leader = None
        if self._shard:
            self._shard.join(None)
            self._shard.forget_all()

    def unload(self) -> None:
        self.checkpoint = self.assignment = self.peers = self._shard = self._stores = None
        self.leader = self.lm_head = None
        self._loaded.close()

    def retreat(self, error: Exception) -> bool:
        """Whether this is a fault of the GPU, after which the rank can go on under a new plan."""
        if retreats := self._backends.retreat(error):
            self.unload()
        return retreats

    def _replace_layers(
        self, params: ContextParams, checkpoint: Checkpoint, assignment: Assignment
    ) -> None:
        """The matrices that the old and the new layers both need stay in memory."""
        old_shard, old_peers, old_stores = self._shard, self.peers, self._stores
        self.assignment = self.peers = self._shard = self._stores = None
        self.leader = self.lm_head = None
        self._loaded = ExitStack()
        parts = [block.feed_forward for block in checkpoint.config.blocks]
        has_experts = any(isinstance(part, ExpertsConfig) for part in parts)
        if (params.expert_slots or params.expert_cache) and not has_experts:
            log.warning("the model has no routed experts, so a bound on them changes nothing")
        with ExitStack() as stack:
            if old_shard:
                stack.callback(old_shard.close)  # which the new shard does, unless this fails
            if old_peers:
                old_peers.close()
            if old_stores:
                old_stores.close()
            on_gpu = assignment.layers[: assignment.gpu_experts or 0]
            stores = LocalStores(params, assignment.expert_budget, on_gpu)
            stack.callback(stores.close)
            peers = None
            if params.expert_peers:
                peers = ExpertPeers(params, checkpoint, assignment.layers, stores, old_peers)
                stack.callback(peers.close)
            shard = ModelShard(
                checkpoint,
                self._backends,
                assignment,
                params.quant,
                params.cache_type,
                self._check_the_load,
                stores=peers or stores,
                reuse=old_shard,
                dumped=params.dumped_layers(len(parts), checkpoint.config.illegal_cuts),
            )
            stack.callback(shard.close)
            if assignment.shares_output and (assignment.follows or assignment.windows[0].start):
                self.lm_head = shard.load_lm_head()
            stores.prepare()
            if peers:
                peers.await_start(self._check_the_load)
            self._loaded = stack.pop_all()
        self._shard, self.peers, self._stores = shard, peers, stores

    def _check_the_load(self) -> None:
        if self._check:
            self._check()
