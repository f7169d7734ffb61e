"""Opening a rank's port, and what every rank answers there whatever else it is doing."""

import errno
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable

from ..comm.keys import key_of
from ..comm.links import Caller, Event, Garbled, Received, Switchboard
from ..comm.network import Neighbourhood
from ..comm.wire import PROTOCOL_VERSION, Message, VersionError, field
from ..errors import InputError, PipelineError, RingError, WireError
from ..params import ContextParams
from ..plugins import discover
from ..system.free_memory import host_id
from .protocol import Tag, text_field

log = logging.getLogger(__name__)

Handler = Callable[[Caller, Message], None]

_RING_TAGS = frozenset(Tag)


class Port:
    def __init__(self, params: ContextParams) -> None:
        discover()  # before any peer can call, so that none has a say in what is loaded
        self.params = params
        self.key = key_of(params)
        self.neighbourhood = Neighbourhood(params, keyed=self.key is not None)
        self.busy: Callable[[object], str] = lambda run: ""  # why that run cannot have this rank
        self._instance = secrets.randbits(63)  # process ids repeat, across containers too
        self.process = f"process {os.getpid()} on {socket.gethostname()}"
        self.board = Switchboard(self.key)
        self.take_batches(None)
        self._routes: dict[str, Handler] = {}
        self._next_warning = 0.0
        try:
            self._listen()
        except BaseException:
            self.board.close()
            raise
        if not self.neighbourhood.is_private and not self.key:
            log.info("traffic is encrypted, but without --cluster-key only addresses are checked")

    def route(self, tag: str, handler: Handler) -> None:
        """Give a service its messages, on the port's thread, where it must not block.

        If the handler raises a PipelineError, the caller is refused with that reason.
        """
        self._routes[tag] = handler

    def take_batches(self, take: Callable[[Caller, list[bytes]], None] | None) -> None:
        """Say who gets the frames of each batch. Between runs they are dropped."""
        self.board.divert(Tag.BATCH, take or (lambda caller, frames: None))

    def _listen(self) -> None:
        params, address = self.params, self.neighbourhood.listen
        try:
            self.board.listen(address, self.neighbourhood.admits, not self.neighbourhood.is_private)
        except OSError as error:
            if params.peers and (holder := self._who_holds_my_address()):
                raise RingError(holder) from None
            if params.peers:
                problem = f"rank {params.rank} cannot listen on {address}"
                raise _cannot_listen(error, problem, "check --rank, or add --bind") from None
            raise _cannot_listen(error, f"cannot listen on {address}", "check --listen") from None
        if also := self.neighbourhood.also:
            try:
                self.board.also_listen(also)
            except OSError as error:
                raise _cannot_listen(error, f"cannot listen on {also}", "check --listen") from None

    def _who_holds_my_address(self) -> str | None:
        rank = self.params.rank
        line = self.board.dial(self.neighbourhood.dial(self.neighbourhood.own_address()))
        line.send(Tag.HELLO)
        deadline = time.monotonic() + 1
        try:
            while (left := deadline - time.monotonic()) > 0:
                for event in self.board.poll(left):
                    if isinstance(event, Received) and event.message.tag == Tag.IDENTITY:
                        meta, address = event.message.meta, self.neighbourhood.own_address()
                        theirs, process = field(meta, "rank", int), text_field(meta, "process")
                        if theirs != rank:
                            return f"{address} is taken by rank {theirs} of a ring, in {process}"
                        return (
                            f"rank {rank} is taken twice: by {process}, which answers at "
                            f"{address}, and by this one, {self.process}"
                        )
        except WireError:
            pass  # whatever answers there is no rank
        finally:
            self.board.hang_up(line)
        return None

    def answer(self, event: Event) -> None:
        """Deal with an event that is no part of this rank's current run."""
        if not isinstance(event.source, Caller):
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

    def _dispatch(self, caller: Caller, message: Message) -> None:
        tag = message.tag
        if handler := self._routes.get(tag):
            try:
                handler(caller, message)
            except PipelineError as error:
                self.refuse(caller, str(error))
        elif tag in (Tag.PING, Tag.PROBE):
            self.board.reply(caller, Tag.PONG)
        elif tag == Tag.HELLO:
            identity = {"rank": self.params.rank, "process": self.process}
            identity |= {"host": socket.gethostname(), "system": host_id()}
            identity |= {"instance": self._instance, "busy": self.busy(message.meta.get("run"))}
            self.board.reply(caller, Tag.IDENTITY, identity)
        elif tag not in _RING_TAGS:  # those are answers, or left over from an earlier epoch
            self.board.reply(caller, Tag.NOT_IMPLEMENTED, {"tag": tag})

    def refuse(self, caller: Caller, reason: str) -> None:
        self._warn(f"refused a caller: {reason}")
        self.board.reply(caller, Tag.REFUSED, {"reason": reason})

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
