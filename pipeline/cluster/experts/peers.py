"""A rank's side of --rpc-engine: other machines that run some of its routed experts."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from pipeline.batch import Batch
from pipeline.cluster.protocol import PeerReport
from pipeline.comm.codecs.datatypes import AUTO, EXACT, for_links, is_shaped
from pipeline.errors import InputError
from pipeline.kernels.expert_exchange import MAX_PEERS, MAX_TOKENS
from pipeline.kernels.gpus import has_native_ops
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.expert_cache import LocalStores
from pipeline.model.experts import ExpertStore, StoreMaker
from pipeline.model.loader import Loader
from pipeline.model.shard import ModelShard, Work
from pipeline.params import CommParams, ContextParams
from pipeline.params.ring import COMBINED, SOLO

from .link import Link, experts_of
from .pattern import EVERY_EXPERT, expert_tensors, patterns_of, place_experts
from .shared import SharedExperts, Sharing, deal

log = logging.getLogger(__name__)

# The flags that ranks add to `Batch.peer_use`.
USED = 1  # a peer ran some of the batch's experts
MISSED = 2  # a rank has peers, and had to do without any of them


def applied_mode(params: ContextParams, flags: int) -> str:
    """`flags` are those of all a request's batches. A request that ever fell back ran solo."""
    return COMBINED if params.is_layer_mode or flags == USED else SOLO


class ExpertPeers:
    """The links to a rank's expert peers, and the StoreMaker for layers whose experts they share.

    The other layers get their stores from `local`. The peers load while the rank does. `earlier`
    is the same rank's set of peers before its layers changed. Only `links` and `report` are for
    other threads.
    """

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        layers: Iterable[int],
        local: StoreMaker,
        earlier: "ExpertPeers | None" = None,
    ) -> None:
        config, self._local = checkpoint.config, local
        self._comm = _comm_for_peers(params)
        self._sharing = Sharing(params.expert_residency == "both", self._is_exact)
        self._kernels: set[tuple[str, str]] = set()  # the rank's own, in the shared layers
        self._noted: set[str] = earlier._noted if earlier else set()  # peers said to be inexact
        held = _experts_by_peer(params, checkpoint, set(layers))
        is_streamed = params.expert_slots or params.expert_cache
        self._exchanges = (
            self._sharing.keeps_copy
            and not is_streamed
            and self._comm.datatype == EXACT
            and len(held) <= MAX_PEERS
            and has_native_ops()
            and not params.uses_torch
        )
        self.links = [
            Link(peer, params, checkpoint, ids, self._comm, self._fallback, self._exchanges)
            for peer, ids in held.items()
        ]
        shared = sorted({layer for ids in held.values() for layer in ids})
        self._standby: LocalStores | None = None
        if shared and not (self._sharing.keeps_copy or is_streamed):
            slots = 2 * max(experts_of(config, layer).used for layer in shared)
            self._standby = LocalStores(replace(params, expert_slots=slots), None)
        # Now, so that no two threads download one shard.
        checkpoint.fetch(name for layer in shared for name in expert_tensors(config, layer))
        known = {link.address: link for link in earlier.links} if earlier else {}
        for link in self.links:
            link.start(known.get(link.address))

    def __call__(self, load: Loader, layer: int, config: ExpertsConfig) -> ExpertStore:
        links = [link for link in self.links if layer in link.held]
        if not links:
            return self._local(load, layer, config)
        own, ops = (self._standby or self._local)(load, layer, config), load.ops
        self._kernels.add((ops.backend, ops.isa))
        return SharedExperts(load, layer, own, links, self._sharing)

    def await_start(self, check: Callable[[], None]) -> None:
        """Until each peer is ready or has been given up for now."""
        for link in self.links:
            while not link.settled.wait(0.05):
                check()
        self._note_rounding()

    def forward(self, batch: Batch, x: Floats, shard: ModelShard) -> Work:
        """Run the shard, keeping solo sequences off the peers. The batch notes their use."""
        if not batch.spans:
            return batch, shard.forward(batch, x)
        sharing = self._sharing
        if batch.solo:
            solo = np.array([span.sequence in batch.solo for span in batch.spans])
            sharing.solo = solo.repeat([span.tokens for span in batch.spans])
            sharing.solo_wanted = solo.repeat([span.wanted for span in batch.spans])
        sharing.used, missed = False, self._alone()
        sharing.in_c = self._exchanges and sharing.may_be_in_c and self._ready_exchanges(batch)
        try:
            x = shard.forward(batch, x)
        finally:
            sharing.solo = sharing.solo_wanted = None
        if sharing.in_c:
            for link in self.links:
                link.check_exchange()
            sharing.used |= not batch.solo and not self._alone()  # even where no job would pay
        self._note_rounding()
        if self._standby and not batch.solo and all(link.lease for link in self.links):
            self._standby.release()
        flags = USED if sharing.used else 0
        if missed or self._alone():
            flags |= MISSED
        return batch._replace(peer_use=batch.peer_use | flags), x

    def report(self) -> list[PeerReport]:
        return [
            {
                "address": link.address,
                "layers": sorted(link.held),
                "reachable": link.reachable,
                "connected": link.lease is not None,
                "round_trips": link.traffic[0],
                "activation_bytes_sent": link.traffic[1],
            }
            for link in self.links
        ]

    def close(self) -> None:
        for link in self.links:
            link.close()
        if self._standby:
            self._standby.close()

    def _ready_exchanges(self, batch: Batch) -> bool:
        """Whether the C can run this batch: all solo, or with an exchange to every live peer."""
        is_solo = bool(batch.solo) and all(span.sequence in batch.solo for span in batch.spans)
        if batch.tokens > MAX_TOKENS or (batch.solo and not is_solo):
            return False
        ready = [link.ready_exchange(not is_solo and self._is_exact(link)) for link in self.links]
        return is_solo or all(ready)

    def _alone(self) -> bool:
        """Whether no peer is connected."""
        return not any(link.lease for link in self.links)

    def _fallback(self) -> str:
        where = "" if self._sharing.keeps_copy else ", with its experts read from disk,"
        what = "Falling back to solo" if self._alone() else "Going on without it"
        return f"{what}{where} until it is there."

    def _is_exact(self, link: Link) -> bool:
        """Whether the peer gives the very bits that this rank would."""
        if (lease := link.lease) is None:
            return True
        theirs = zip(lease.backend.split("+"), lease.isa.split("+"), strict=False)
        # Of our own kernels, only the portable ones may lack a fused multiply-add.
        kinds = {
            (backend in ("native", "gpu"), isa == "portable")
            for backend, isa in (*theirs, *self._kernels)
        }
        return self._comm.datatype == EXACT and kinds in ({(True, False)}, {(True, True)})

    def _note_rounding(self) -> None:
        for link in self.links:
            if link.address in self._noted or not (lease := link.lease) or self._is_exact(link):
                continue
            self._noted.add(link.address)
            ours = " and ".join(" ".join(kernels) for kernels in sorted(self._kernels))
            why = f"runs {lease.backend} {lease.isa} kernels, and this rank {ours}"
            if self._comm.datatype != EXACT:
                why = f"gets its activations as {self._comm.datatype}"
            log.warning(
                "the expert peer %s %s, so combined output is close to solo but not bit-identical",
                link.address,
                why,
            )


def _comm_for_peers(params: ContextParams) -> CommParams:
    """In a ring, --comm-datatype is for the links between ranks, and the peers' stay exact."""
    in_ring = params.is_worker or params.ranks > 1 or params.discover
    datatype = for_links(params.comm.datatype)
    if in_ring or datatype == AUTO:
        datatype = EXACT
    if is_shaped(datatype):
        raise InputError("shaped is fitted to a cut between layers; give expert peers a rot type")
    return replace(params.comm, datatype=datatype)


def _experts_by_peer(
    params: ContextParams, checkpoint: Checkpoint, layers: set[int]
) -> dict[str, dict[int, range]]:
    """Each peer's experts, by layer. A peer that gets none is left out, with a warning."""
    config, patterns = checkpoint.config, patterns_of(params)
    placed = place_experts(params, config)
    held: dict[str, dict[int, range]] = {peer: {} for peer in patterns}
    for layer in sorted(placed.keys() & layers):
        ranges = deal(experts_of(config, layer).count, len(placed[layer]))
        for peer, ids in zip(placed[layer], ranges, strict=True):
            if ids:
                held[peer][layer] = ids
    outcome = "Going on without it." if any(held.values()) else "Falling back to solo."
    for peer in [peer for peer in held if not held[peer]]:
        matched = {layer for layer in placed if peer in placed[layer]}
        why = f"--combined-ot-pattern '{patterns[peer]}' matches nothing"
        if matched & layers:
            why = "there are more peers than experts"
        elif matched:
            why += " in this rank's layers"
        elif any(expert_tensors(config, layer) for layer in range(config.layers)):
            why += f"; '{EVERY_EXPERT}' would match names such as blk.0.ffn_up_exps.weight"
        else:
            why += ", since the model has no routed experts"
        log.warning("the expert peer %s gets no work: %s. %s", peer, why, outcome)
        del held[peer]
    return held
