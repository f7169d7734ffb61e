"""A worker's checks of an attach: that it and the head mean one ring, and whose options hold."""

import logging
from collections.abc import Collection

from pipeline.cluster.protocol import INHERITED_OPTIONS, SHARED_OPTIONS, Attach, LinkCodec
from pipeline.cluster.transport.link_codecs import lacks, link_codec, link_entries
from pipeline.errors import RingError
from pipeline.options import flag, pick
from pipeline.params import CommParams, ContextParams
from pipeline.placement import parse_split

log = logging.getLogger(__name__)


def check_place(params: ContextParams, process: str, attach: Attach) -> None:
    """Where both sides were given --peers, raise any difference with both sides' values."""
    if not params.peers or not attach.peers:
        return
    if attach.peers != params.peers:
        ours, theirs = ",".join(params.peers), ",".join(attach.peers)
        raise RingError(f"--peers differs: {ours} here, {theirs} on the head")
    if attach.place != params.rank:
        raise RingError(
            f"rank {params.rank} is taken twice: it belongs at {params.peers[params.rank]}, "
            f"but {process} was also given --rank {params.rank}, and answers where the "
            f"head expects rank {attach.place}"
        )


def negotiate_codec(params: ContextParams, given: Collection[str], attach: Attach) -> LinkCodec:
    """What a worker will send: the head's codec, but for the worker's own options, in `given`.

    Raises RingError if the worker lacks a codec that it would need.
    """
    info, codec = attach.info, attach.codec
    own = pick(params.comm.as_options(), given)
    if own and attach.switched:
        log.warning("the head has overridden this rank's %s", ", ".join(map(flag, own)))
        own = {}
    entry = own.pop("comm_datatype", None)  # if it is one type, it is meant even for the last rank
    if entry and "/" in entry:
        ring = [*info.ring]
        ring[info.rank] = params.peers[params.rank]
        entry = link_entries(entry, params.peers, ring)[info.rank]
    problem = lacks(entry or codec.datatype, info.rank, f"{info.rank} -> {info.next_rank}")
    if attach.receives is not None:  # otherwise the head says so once every rank has accepted
        link = f"{info.previous_rank} -> {info.rank}"
        problem = problem or lacks(attach.receives, info.rank, link)
    if problem:
        raise RingError(problem)
    inherited = {"comm_sparse_percentage": codec.sparse_percentage, "comm_compress": codec.compress}
    return link_codec(entry or codec.datatype, CommParams.of(**inherited | own), own=bool(entry))


def negotiate_params(
    params: ContextParams, given: Collection[str], attach: Attach
) -> ContextParams:
    """A worker's params for this epoch. Raises the reason if its own options do not allow any."""
    ours = params.as_options()
    offered = pick(attach.options, SHARED_OPTIONS + INHERITED_OPTIONS)
    split = offered.pop("layer_split", None)  # for the head's ring, which this rank may not know
    theirs = ContextParams.of(**(ours | offered)).as_options()
    compared = theirs | {"layer_split": split and parse_split(split)}
    for name in SHARED_OPTIONS:
        if name in given and ours[name] != compared[name]:
            here, there = _shown(ours[name]), _shown(compared[name])
            raise RingError(f"{flag(name)} differs: {here} here, {there} on the head")
    return ContextParams.of(**(theirs | pick(ours, given)))


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(f"{share:g}" for share in value)
    return str(value or "none")
