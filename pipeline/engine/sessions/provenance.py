"""What a ring does to state besides computing it: the codecs that it went through, and where."""

from typing import NamedTuple

from pipeline.comm.codecs.datatypes import AUTO, EXACT, is_sparse
from pipeline.engine.lifecycle.builder import RingBuilder


class Provenance(NamedTuple):
    """Two rings with the same `losses` give the same state, whatever else differs."""

    # For each cut that is not exact: the layers before it, and its types for prefill and decode.
    losses: tuple[tuple[int, str, str], ...] = ()
    experts: str = EXACT  # what the head's expert peers are sent

    @property
    def replies_differ(self) -> bool:
        return any(prefill != decode for _, prefill, decode in self.losses)

    def __str__(self) -> str:
        parts = [
            f"{'/'.join(dict.fromkeys(types))} before layer {layer}"
            for layer, *types in self.losses
        ]
        if self.experts != EXACT:
            parts.append(f"{self.experts} to expert peers")
        return ", ".join(parts) or "exact links"


def provenance_of(builder: RingBuilder, has_expert_peers: bool) -> Provenance:
    assert builder.plan
    comm, assignments = builder.codecs.comm, builder.plan.assignments

    def full(entry: str) -> str:
        return f"{entry} at {comm.sparse_percentage:g}%" if is_sparse(entry) else entry

    # What follows the last layer becomes logits, and never state.
    end = max(window.stop for one in assignments for window in one.windows)
    losses = sorted(
        (window.stop, full(link.prefill), full(link.decode))
        for one, link in zip(assignments, builder.links, strict=False)
        for window in one.windows
        if window.stop < end and {link.prefill, link.decode} != {EXACT}
    )
    is_coded = has_expert_peers and len(assignments) == 1 and comm.datatype != AUTO
    return Provenance(tuple(losses), full(comm.datatype) if is_coded else EXACT)
