"""A worker's checks of an attach: that it and the head mean one ring, and whose options hold."""

from collections.abc import Collection
from typing import Any

from pipeline.cluster.protocol import INHERITED_OPTIONS, SHARED_OPTIONS, text_field
from pipeline.cluster.rank.rpc import lacks
from pipeline.cluster.rank_info import RankInfo
from pipeline.cluster.transport.link_codecs import link_entries
from pipeline.comm.wire import field
from pipeline.errors import RingError
from pipeline.options import flag, pick
from pipeline.params import ContextParams
from pipeline.placement import parse_split


def check_place(params: ContextParams, process: str, attach: dict[str, Any]) -> None:
    """Where both sides were given --peers, raise any difference with both sides' values."""
    theirs, place = text_field(attach, "peers"), field(attach, "place", int)
    if not params.peers or not theirs:
        return
    if field(attach, "peers", str) != (peers := ",".join(params.peers)):
        raise RingError(f"--peers differs: {peers} here, {theirs} on the head")
    if place != params.rank:
        raise RingError(
            f"rank {params.rank} is taken twice: it belongs at {params.peers[params.rank]}, "
            f"but {process} was also given --rank {params.rank}, and answers where the "
            f"head expects rank {place}"
        )


def negotiate_params(
    params: ContextParams, given: Collection[str], info: RankInfo, attach: dict[str, Any]
) -> ContextParams:
    """A worker's params for this epoch, with its own link's datatype alone.

    `given` names the options that the user set. Raises the reason if there can be none.
    """
    ours = params.as_options()
    offered = pick(field(attach, "options", dict), SHARED_OPTIONS + INHERITED_OPTIONS)
    if "comm_datatype" in given:
        entry = params.comm.datatype  # alone, it is meant for this rank, even the last
        if "/" in entry:
            ring = [*info.ring]
            ring[info.rank] = params.peers[params.rank]
            entry = link_entries(entry, params.peers, ring)[info.rank]
    else:
        entry = field(offered, "comm_datatype", str)
        if problem := lacks(entry, info.rank, f"{info.rank} -> {info.next_rank}"):
            raise RingError(problem)
    if "receives" in attach:  # otherwise the head says so once every rank has accepted
        link = f"{info.previous_rank} -> {info.rank}"
        if problem := lacks(field(attach, "receives", str), info.rank, link):
            raise RingError(problem)
    ours["comm_datatype"] = offered["comm_datatype"] = entry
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
