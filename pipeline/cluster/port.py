"""Opening a rank's port, and what every rank answers there whatever else it is doing."""

import errno
import logging
import os
import socket
import time
from collections.abc import Callable

from ..comm.links import Caller, Event, Garbled, Received, Switchboard
from ..comm.network import Neighbourhood
from ..comm.wire import PROTOCOL_VERSION, Message, VersionError, field
from ..errors import InputError, PipelineError, RingError, WireError
from ..params import ContextParams
from ..plugins import discover
from .protocol import Tag, text_field

log = logging.getLogger(__name__)

Handler = Callable[[Caller, Message], None]

_RING_TAGS = frozenset(Tag)


class Port:
    def __init__(self, params: ContextParams) -> None:
        discover()  # before any peer can call, so that none has a say in what is loaded
        self.params = params
        self.neighbourhood = Neighbourhood(params)
        self.process = f"process {os.getpid()} on {socket.gethostname()}"
        self.board = Switchboard()
        self.take_batches(None)
        self._routes: dict[str, Handler] = {}
        self._next_warning = 0.0
        try:
            self._listen()
        except BaseException:
            self.board.close()
            raise
        if not self.neighbourhood.is_private:
            log.warning("traffic between ranks is not encrypted; use a network that you trust")

    def route(self, tag: str, handler: Handler) -> None:
        """Give a service its messages, on the port's thread, where it must not block.

        If the handler raises a PipelineError, the caller is refused with that reason.
        """
        self._routes[tag] = handler

    def take_batches(self, take: Callable[[Caller, list[bytes]], None] | None) -> None:
        """Say who gets the frames of each batch. Between runs they are dropped."""
        self.board.divert(Tag.BATCH, take or (lambda caller, frames: None))

    def _listen(self) -> None:
        address, rank = self.neighbourhood.listen, self.params.rank
        try:
            self.board.listen(address, self.neighbourhood.admits)
        except OSError as error:
            if holder := self._who_holds_my_address():
                raise RingError(holder) from None
            problem = f"rank {rank} cannot listen on {address}: {error.strerror}"
            if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
                raise InputError(
                    f"{problem}. It is not this machine's address: check --rank, or add --bind."
                ) from None
            raise RingError(problem) from None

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

    def misplacement(self, attach: dict[str, object]) -> str | None:
        """Why a head's view of the ring cannot be this rank's, with both sides' values."""
        params, rank = self.params, field(attach, "rank", int)
        if field(attach, "peers", str) != (peers := ",".join(params.peers)):
            return f"--peers differs: {peers} here, {text_field(attach, 'peers')} on the head"
        if rank != params.rank:
            return (
                f"rank {params.rank} is taken twice: it belongs at {params.peers[params.rank]}, "
                f"but {self.process} was also given --rank {params.rank}, and answers where the "
                f"head expects rank {rank}"
            )
        return None
