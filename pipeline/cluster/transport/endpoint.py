"""A rank's port, and what every rank answers there whatever else it is doing."""

import errno
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable

from pipeline.cluster.protocol import Hello, Identity, Refused, Tag, UnknownTag
from pipeline.comm.codecs.plugins import discover
from pipeline.comm.keys import key_of
from pipeline.comm.network import AddressBook
from pipeline.comm.reactor import Event, Garbled, PeerId, Reactor, Received
from pipeline.comm.wire import PROTOCOL_VERSION, Message, VersionError
from pipeline.errors import InputError, PipelineError, RingError, WireError
from pipeline.params import ContextParams
from pipeline.system.free_memory import host_id

log = logging.getLogger(__name__)

Handler = Callable[[PeerId, Message], None]

_RING_TAGS = frozenset(Tag)


class Endpoint:
    """A rank's listening port. `busy` says why the head of a run cannot have this rank now."""

    def __init__(
        self, params: ContextParams, busy: Callable[[int | None], str] = lambda run: ""
    ) -> None:
        discover()  # before any peer can call, so that none has a say in what is loaded
        self.params = params
        self.key = key_of(params)
        self.address_book = AddressBook(params, keyed=self.key is not None)
        self._busy = busy
        self._instance = secrets.randbits(63)  # process ids repeat, across containers too
        self.process = f"process {os.getpid()} on {socket.gethostname()}"
        self.reactor = Reactor(self.key)
        self.reactor.leave_unparsed(Tag.BATCH)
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
        connection = self.reactor.dial(self.address_book.dial(address))
        connection.send(Tag.HELLO)
        deadline = time.monotonic() + 1
        try:
            while (left := deadline - time.monotonic()) > 0:
                for event in self.reactor.poll(left):
                    if isinstance(event, Received) and event.message.tag == Tag.IDENTITY:
                        holder = event.message.read(Identity)
                        theirs, process = holder.rank, holder.process
                        if theirs != rank:
                            return f"{address} is taken by rank {theirs} of a ring, in {process}"
                        return (
                            f"rank {rank} is taken twice: by {process}, which answers at "
                            f"{address}, and by this one, {self.process}"
                        )
        except WireError:
            pass  # whatever answers there is no rank
        finally:
            self.reactor.hang_up(connection)
        return None

    def answer(self, event: Event) -> None:
        """Deal with an event that is no part of this rank's current run."""
        if not isinstance(event.source, PeerId):
            return
        if isinstance(event, Garbled) and isinstance(event.error, VersionError):
            reason = (
                f"protocol version {event.error.theirs}, where this rank has {PROTOCOL_VERSION}"
            )
            self.refuse(event.source, f"the caller has {reason}")
        elif isinstance(event, Garbled):
            self.ignore(str(event.error))
        elif isinstance(event, Received):
            self._dispatch(event.source, event.message)

    def _dispatch(self, caller: PeerId, message: Message) -> None:
        tag = message.tag
        if handler := self._routes.get(tag):
            try:
                handler(caller, message)
            except PipelineError as error:
                self.refuse(caller, str(error))
        elif tag in (Tag.PING, Tag.PROBE):
            self.reactor.reply(caller, Tag.PONG)
        elif tag not in _RING_TAGS:  # those are answers, or left over from an earlier epoch
            self.reactor.reply(caller, Tag.NOT_IMPLEMENTED, UnknownTag(tag))

    def _identify(self, caller: PeerId, message: Message) -> None:
        host, busy = socket.gethostname(), self._busy(message.read(Hello).run)
        identity = Identity(self.params.rank, self.process, self._instance, host, host_id(), busy)
        self.reactor.reply(caller, Tag.IDENTITY, identity)

    def refuse(self, caller: PeerId, reason: str) -> None:
        self._warn(f"refused a caller: {reason}")
        self.reactor.reply(caller, Tag.REFUSED, Refused(reason))

    def ignore(self, why: str) -> None:
        self._warn(f"ignored a malformed message: {why}")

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
