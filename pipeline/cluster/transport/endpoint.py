"""A rank's port, and what every rank answers there."""

import errno
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable

from pipeline.cluster.protocol import Hello, Identity, Refused, StandbyOffer, Tag, UnknownTag
from pipeline.comm.calls import Call
from pipeline.comm.codecs.datatypes import discover
from pipeline.comm.keys import key_of
from pipeline.comm.network import AddressBook
from pipeline.comm.reactor import Event, Garbled, PeerId, Reactor, Received, Unparsed
from pipeline.comm.wire import PROTOCOL_VERSION, Message, VersionError
from pipeline.errors import InputError, PipelineError, RingError
from pipeline.params import ContextParams
from pipeline.system.memory import host_id

log = logging.getLogger(__name__)

Handler = Callable[[PeerId, Message], None]

_RING_TAGS = frozenset(Tag)


class Endpoint:
    """A rank's listening port. `busy` says why the head of a run cannot have this rank now."""

    def __init__(self, params: ContextParams, busy: Callable[[int | None], str]) -> None:
        discover()  # before any peer can call, so that none has a say in what is loaded
        self.params = params
        self.key = key_of(params)
        self.address_book = AddressBook(params, keyed=self.key is not None)
        self.name = params.machine_name
        self.standby: StandbyOffer | None = None
        self.replaced: dict[int, str] = {}  # by a head's run, who has taken its place
        self._busy = busy
        self._instance = secrets.randbits(63)  # process ids repeat, across containers too
        self.process = f"process {os.getpid()} on {socket.gethostname()}"
        self.reactor = Reactor(self.key)
        self.reactor.divert(Tag.BATCH, Unparsed)
        self._routes: dict[str, Handler] = {Tag.HELLO: self._identify}
        self._next_warning = 0.0
        try:
            self._listen()
        except BaseException:
            self.reactor.close()
            raise
        if not self.address_book.is_private and not self.key:
            log.info("traffic is encrypted, but without --cluster-key only addresses are checked")

    def route(self, tag: str, handler: Handler) -> None:
        """Give a service its messages, on the reactor thread, where it must not block.

        If the handler raises a PipelineError, the caller is refused with that reason.
        """
        self._routes[tag] = handler

    def _listen(self) -> None:
        params, address = self.params, self.address_book.listen
        try:
            self.reactor.listen(address, self.address_book.admits, not self.address_book.is_private)
        except OSError as error:
            if params.peers and (holder := self._who_holds_my_address()):
                raise RingError(holder) from None
            if params.peers:
                problem = f"rank {params.rank} cannot listen on {address}"
                raise _cannot_listen(error, problem, "check --rank, or add --bind") from None
            raise _cannot_listen(error, f"cannot listen on {address}", "check --listen") from None
        if also := self.address_book.also:
            try:
                self.reactor.also_listen(also)
            except OSError as error:
                raise _cannot_listen(error, f"cannot listen on {also}", "check --listen") from None

    def _who_holds_my_address(self) -> str | None:
        rank, address = self.params.rank, self.address_book.own_address()
        try:
            with Call(self.address_book.dial(address), self.key, timeout=1) as call:
                holder = call.ask(Tag.HELLO).read(Identity)
        except PipelineError:
            return None  # whatever holds the address is no rank of this cluster
        if holder.rank != rank:
            return f"{address} is taken by rank {holder.rank} of a ring, in {holder.process}"
        return (
            f"rank {rank} is taken twice: by {holder.process}, which answers at {address}, "
            f"and by this one, {self.process}"
        )

    def answer(self, event: Event) -> None:
        """Deal with an event that is no part of this rank's current run."""
        match event:
            case Garbled(PeerId() as caller, VersionError(theirs=theirs)):
                versions = f"protocol version {theirs}, where this rank has {PROTOCOL_VERSION}"
                self._refuse(caller, f"the caller has {versions}")
            case Garbled(PeerId(), error):
                self._warn(f"ignored a malformed message: {error}")
            case Received(PeerId() as caller, message):
                self._dispatch(caller, message)

    def _dispatch(self, caller: PeerId, message: Message) -> None:
        tag = message.tag
        if handler := self._routes.get(tag):
            try:
                handler(caller, message)
            except PipelineError as error:
                self._refuse(caller, str(error))
        elif tag in (Tag.PING, Tag.PROBE):
            self.reactor.reply(caller, Tag.PONG)
        elif tag not in _RING_TAGS:  # those are answers, or left over from an earlier epoch
            self.reactor.reply(caller, Tag.NOT_IMPLEMENTED, UnknownTag(tag))

    def _identify(self, caller: PeerId, message: Message) -> None:
        params, run = self.params, message.read(Hello).run
        process = params.rank, self.process, self._instance, socket.gethostname(), host_id()
        successor = "" if run is None else self.replaced.get(run, "")
        identity = Identity(
            *process, self._busy(run), self.name, params.join, self.standby, successor
        )
        self.reactor.reply(caller, Tag.IDENTITY, identity)

    def _refuse(self, caller: PeerId, reason: str) -> None:
        self._warn(f"refused a caller: {reason}")
        self.reactor.reply(caller, Tag.REFUSED, Refused(reason))

    def _warn(self, text: str) -> None:
        if time.monotonic() >= self._next_warning:  # a flood must not fill the log
            self._next_warning = time.monotonic() + 0.1
            log.warning("%s", text)


def _cannot_listen(error: OSError, problem: str, advice: str) -> PipelineError:
    if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
        return InputError(
            f"{problem}: {error.strerror}. It is not this machine's address: {advice}."
        )
    return RingError(f"{problem}: {error.strerror}")
