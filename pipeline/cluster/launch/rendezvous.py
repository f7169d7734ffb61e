"""The rendezvous: launchers do not list addresses, so each worker tells the head its own."""

import ipaddress
import logging
import socket
import time
from typing import NamedTuple

from pipeline.address import Address, parse_address
from pipeline.cluster.protocol import Arrived, PeerList, Refused, RendezvousTag, Tag
from pipeline.comm.calls import Call
from pipeline.comm.keys import key_of
from pipeline.comm.network import resolve, source_towards
from pipeline.comm.reactor import Garbled, PeerId, Reactor, Received
from pipeline.errors import RingError, WireError
from pipeline.params import ContextParams

from . import MEET_VARIABLE, Launch

log = logging.getLogger(__name__)


class _Arrival(NamedTuple):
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
        return (_call_head if launch.rank else _await_workers)(launch, params, place, port)


def _call_head(launch: Launch, params: ContextParams, place: Address, port: int) -> list[str]:
    name = f"rank 0 (at {place}, where the ranks of {launch.launcher} meet)"
    try:
        host = str(source_towards(place))
    except OSError as error:
        raise RingError(f"there is no route to {name}: {error.strerror}") from None
    arrived = Arrived(launch.job, launch.rank, launch.size, host, port, place.host)
    with Call(place, key_of(params), params.connect_timeout, patient=True, name=name) as call:
        answer = call.ask(RendezvousTag.ARRIVED, arrived)
    if answer.tag == Tag.REFUSED:
        raise RingError(f"{name} refuses: {answer.read(Refused).reason}")
    return list(answer.read(PeerList).peers)


def _await_workers(launch: Launch, params: ContextParams, place: Address, port: int) -> list[str]:
    reactor = Reactor(key_of(params))
    arrivals: dict[int, _Arrival] = {}
    try:
        _open(reactor, launch, place)
        try:
            _gather(reactor, launch, arrivals, params.connect_timeout)
        except RingError as error:
            for arrival in arrivals.values():
                reactor.reply(arrival.caller, Tag.REFUSED, Refused(str(error)))
            raise
        # The head's own name may lead it to loopback, so it goes by where the others found it.
        heads = [arrival.head for arrival in arrivals.values() if not _is_loopback(arrival.head)]
        own = Address(heads[0] if heads else place.host, port)
        others = [arrivals[rank].address for rank in range(1, launch.size)]
        others = [one._replace(host=own.host) if _is_loopback(one.host) else one for one in others]
        peers = [str(one) for one in (own, *others)]
        for arrival in arrivals.values():
            reactor.reply(arrival.caller, RendezvousTag.PEERS, PeerList(tuple(peers)))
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


def _gather(
    reactor: Reactor, launch: Launch, arrivals: dict[int, _Arrival], timeout: float
) -> None:
    deadline = time.monotonic() + timeout
    while missing := [str(rank) for rank in range(1, launch.size) if rank not in arrivals]:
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
                    _admit(launch, arrivals, event.source, event.message.read(Arrived))
            except WireError as error:
                log.warning("turned a caller away from the rendezvous: %s", error)
                reactor.reply(event.source, Tag.REFUSED, Refused(str(error)))


def _admit(launch: Launch, arrivals: dict[int, _Arrival], caller: PeerId, arrived: Arrived) -> None:
    if (arrived.job, arrived.ranks) != (launch.job, launch.size):
        raise WireError(f"two jobs meet at one port. Give one of them another by {MEET_VARIABLE}.")
    rank = arrived.rank
    if not 0 < rank < launch.size or rank in arrivals:
        raise WireError(f"rank {rank} is taken twice, or is not one of this job's")
    try:
        host, head = map(ipaddress.ip_address, (arrived.host, arrived.head))
        address = parse_address(str(Address(str(host), arrived.port)))
    except ValueError:
        raise WireError(f"rank {rank} gave a malformed address") from None
    arrivals[rank] = _Arrival(caller, address, str(head))


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
