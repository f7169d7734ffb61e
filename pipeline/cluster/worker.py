"""A worker's life: wait for a head, check that both mean the same ring, serve it, and repeat."""

import logging
import time
from collections.abc import Collection
from typing import Any

from ..comm.dump import check_folder
from ..comm.links import Caller, Event, Received
from ..comm.wire import Message, field
from ..datatypes import per_link
from ..errors import PipelineError, RingError, WireError
from ..model.checkpoint import open_checkpoint
from ..model.manifest import check_config
from ..options import flag, pick
from ..params import ContextParams
from .computer import Computer
from .duties import lacks
from .port import Port
from .protocol import LENT_OPTIONS, SHARED_OPTIONS, Tag, rank_name, text_field
from .session import Session
from .steering import Sending

log = logging.getLogger(__name__)


class Worker:
    """`given` names the options that the user set for this rank, rather than left to the head."""

    def __init__(self, params: ContextParams, given: Collection[str]) -> None:
        self._params = params
        self._given = given
        if params.dump_folder:
            check_folder(params.dump_folder)
        self._checkpoint = open_checkpoint(params.model)
        self._computer = Computer(params, self._checkpoint)
        self._port = Port(params)
        self._session: Session | None = None

    def run(self) -> None:
        """Serve heads for ever. With --once, serve one, and raise RingError if its run failed."""
        params = self._params
        try:
            while True:
                log.info("waiting for the head, on %s", self._port.neighbourhood.listen)
                error = self._serve(self._await_head())
                if params.once and error:
                    raise RingError(error)
                if params.once:
                    return
                if error:
                    log.warning("the run ended: %s", error)
        finally:
            self._port.board.close()

    def _await_head(self) -> Session:
        params = self._params
        deadline = time.monotonic() + params.connect_timeout
        while self._session is None:
            left = deadline - time.monotonic() if params.once else None
            if left is not None and left <= 0:
                raise RingError(
                    f"the head, {rank_name(params, 0)}, did not call within --connect-timeout of "
                    f"{params.connect_timeout:g} s (link 0 -> {params.rank})"
                )
            for event in self._port.board.poll(left):
                self._handle(event)
        return self._session

    def _serve(self, session: Session) -> str | None:
        next_tick = 0.0
        while not session.ended:
            for event in self._port.board.poll(next_tick - time.monotonic()):
                self._handle(event)
            if not session.ended and time.monotonic() >= next_tick:
                next_tick = time.monotonic() + session.interval
                session.tick()
        if self._session is session:
            self._session = None
        return session.error

    def _handle(self, event: Event) -> None:
        session = self._session
        if session and not session.ended and session.handle(event):
            return
        match event:
            case Received(Caller() as head, Message(tag=Tag.PIPELINE_ATTACH, meta=attach)):
                self._attach(head, attach)
            case _:
                self._port.answer(event)

    def _attach(self, head: Caller, attach: dict[str, Any]) -> None:
        current = self._session
        if current and not current.ended:
            current.tick()  # a head that has just restarted need not wait for the timeout
        try:
            if current and (not current.ended or self._params.once):
                raise RingError(
                    f"rank 0 is taken twice: this rank serves {current.head_process}, "
                    f"and now {text_field(attach, 'process')} asks"
                )
            params = self._agree(attach)
            self._session = Session(self._port, self._computer, params, head, attach)
        except WireError as error:
            self._port.ignore(str(error))
        except PipelineError as error:
            self._port.refuse(head, str(error))
            if self._params.once and not current:
                raise RingError(f"refused the head: {error}") from None
        else:
            sending = Sending.of(params.comm.datatype, "comm_datatype" in self._given)
            self._port.board.reply(head, Tag.ACCEPTED, sending._asdict())

    def _agree(self, attach: dict[str, Any]) -> ContextParams:
        """This rank's params for a run with this head, with its own link's datatype alone.

        Raises the reason if there can be none.
        """
        if misplacement := self._port.misplacement(attach):
            raise RingError(misplacement)
        check_config(self._checkpoint, attach.get("manifest"))
        first, end = field(attach, "first_layer", int), field(attach, "end_layer", int)
        if not 0 <= first < end <= self._checkpoint.config.layers:
            raise WireError(f"the model has no layers [{first}, {end})")
        ours = self._params.as_options()
        offered = pick(field(attach, "options", dict), SHARED_OPTIONS + LENT_OPTIONS)
        rank, ranks = self._params.rank, self._params.ranks
        if "comm_datatype" in self._given:
            own = self._params.comm.datatype  # alone, it is meant for this rank, even the last
            entry = per_link(own, ranks)[rank] if "/" in own else own
        else:
            entry = field(offered, "comm_datatype", str)
            if problem := lacks(entry, rank, f"{rank} -> {(rank + 1) % ranks}"):
                raise RingError(problem)
        ours["comm_datatype"] = offered["comm_datatype"] = entry
        theirs = ContextParams.of(**(ours | offered)).as_options()
        for name in SHARED_OPTIONS:
            if name in self._given and ours[name] != theirs[name]:
                here, there = _shown(ours[name]), _shown(theirs[name])
                raise RingError(f"{flag(name)} differs: {here} here, {there} on the head")
        return ContextParams.of(**(theirs | pick(ours, self._given)))


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(f"{share:g}" for share in value)
    return str(value or "none")
