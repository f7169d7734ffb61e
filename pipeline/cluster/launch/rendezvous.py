"""Launchers do not list their ranks' addresses, so each worker brings its own to the head."""

import ipaddress
import logging
import socket
import time
from enum import StrEnum
from typing import Any, NamedTuple

from pipeline.address import Address, parse_address
from pipeline.cluster.protocol import Tag, text_field
from pipeline.comm.calls import Call
from pipeline.comm.keys import key_of
from pipeline.comm.network import resolve, source_towards
from pipeline.comm.reactor import Garbled, PeerId, Reactor, Received
from pipeline.comm.wire import field
from pipeline.errors import RingError, WireError
from pipeline.params import ContextParams

from .environment import MEET_VARIABLE, Launch

log = logging.getLogger(__name__)


class MeetingTag(StrEnum):
    ARRIVED = "arrived"
    PEERS = "peers"


class _Guest(NamedTuple):
    caller: PeerId
    address: Address  # on loopback for a rank on the head's machine
    head: str  # the address at which it reached the head


def meet(launch: Launch, params: ContextParams) -> list[str]:
    """Every rank's address, in order."""
    named = launch.meeting_place
    place = Address(str(resolve(named.host)[0]), named.port)
    # Held until all have one, so that ranks on one machine do not choose the same port.
    with socket.socket(socket.AF_INET6 if ":" in place.host else socket.AF_INET) as held:
        held.bind(("", 0))
        port: int = held.getsockname()[1]
        if params.bind:
            port = parse_address(params.bind, default_port=port).port
        return (_visit if launch.rank else _host)(launch, params, place, port)


def _visit(launch: Launch, params: ContextParams, place: Address, port: int) -> list[str]:
    name = f"rank 0 (at {place}, where the ranks of {launch.launcher} meet)"
    try:
        host = str(source_towards(place))
    except OSError as error:
        raise RingError(f"there is no route to {name}: {error.strerror}") from None
    arrival = {"job": launch.job, "rank": launch.rank, "ranks": launch.size}
    with Call(place, key_of(params), params.connect_timeout, patient=True, name=name) as call:
        answer = call.ask(
            MeetingTag.ARRIVED, arrival | {"host": host, "port": port, "head": place.host}
        )
    if answer.tag == Tag.REFUSED:
        raise RingError(f"{name} refuses: {text_field(answer.meta, 'reason')}")
    return [str(peer) for peer in field(answer.meta, "peers", list)]


def _host(launch: Launch, params: ContextParams, place: Address, port: int) -> list[str]:
    reactor = Reactor(key_of(params))
    guests: dict[int, _Guest] = {}
    try:
        _open(reactor, launch, place)
        try:
            _gather(reactor, launch, guests, params.connect_timeout)
        except RingError as error:
            for guest in guests.values():
                reactor.reply(guest.caller, Tag.REFUSED, {"reason": str(error)})
            raise
        # The head's own name may lead it to loopback, so it goes by where the others found it.
        heads = [guest.head for guest in guests.values() if not _is_loopback(guest.head)]
        own = Address(heads[0] if heads else place.host, port)
        others = [guests[rank].address for rank in range(1, launch.size)]
        others = [one._replace(host=own.host) if _is_loopback(one.host) else one for one in others]
        peers = [str(one) for one in (own, *others)]
        for guest in guests.values():
            reactor.reply(guest.caller, MeetingTag.PEERS, {"peers": peers})
        return peers
    finally:
        reactor.close()


def _open(reactor: Reactor, launch: Launch, place: Address) -> None:
    by_number = launch.meeting_place.host == place.host
    private = _is_loopback(place.host) and (launch.is_one_machine or by_number)
    anywhere = "::" if ":" in place.host else "0.0.0.0"
    if not private and not reactor.key:
        log.warning("without --cluster-key, any machine that calls now could become a rank")
    try:
        reactor.listen(place if private else Address(anywhere, place.port), lambda ip: True)
    except OSError as error:
        raise RingError(
            f"the ranks cannot meet at port {place.port}: {error.strerror}. "
            f"Set {MEET_VARIABLE}=HOST:PORT on every rank."
        ) from None


def _gather(reactor: Reactor, launch: Launch, guests: dict[int, _Guest], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while missing := [str(rank) for rank in range(1, launch.size) if rank not in guests]:
        if time.monotonic() >= deadline:
            raise RingError(
                f"rank {', '.join(missing)} of {launch.launcher}'s {launch.size} did not call "
                f"within --connect-timeout of {timeout:g} s"
            )
        for event in reactor.poll(deadline - time.monotonic()):
            if not isinstance(event.source, PeerId):
                continue
            try:
                if isinstance(event, Garbled):
                    raise event.error
                if isinstance(event, Received):
                    _admit(launch, guests, event.source, event.message.meta)
            except WireError as error:
                log.warning("turned a caller away from the meeting: %s", error)
                reactor.reply(event.source, Tag.REFUSED, {"reason": str(error)})


def _admit(launch: Launch, guests: dict[int, _Guest], caller: PeerId, meta: dict[str, Any]) -> None:
    if (field(meta, "job", str), field(meta, "ranks", int)) != (launch.job, launch.size):
        raise WireError(f"two jobs meet at one port. Give one of them another by {MEET_VARIABLE}.")
    rank, port = field(meta, "rank", int), field(meta, "port", int)
    if not 0 < rank < launch.size or rank in guests:
        raise WireError(f"rank {rank} is taken twice, or is not one of this job's")
    try:
        host, head = (ipaddress.ip_address(field(meta, key, str)) for key in ("host", "head"))
        address = parse_address(str(Address(str(host), port)))
    except ValueError:
        raise WireError(f"rank {rank} gave a malformed address") from None
    guests[rank] = _Guest(caller, address, str(head))


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
