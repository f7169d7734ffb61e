"""--standby: a worker that takes the head's place when the head is lost.

Its own cable or its own sleep also makes a head look lost. So it first calls the head, and then
asks the other workers. There is no election: standbys wait their turn, in the order of the roster.
"""

import logging
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any, NamedTuple

from pipeline.address import Address
from pipeline.cluster.protocol import (
    SUCCESSION_OPTIONS,
    Depose,
    Deposed,
    Identity,
    Roster,
    StandbyOffer,
    Succession,
    Tag,
    rank_name,
)
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.comm.calls import Call
from pipeline.errors import InputError, PipelineError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import model_hash, verify_download
from pipeline.model.tokenizer import load_tokenizer
from pipeline.options import pick
from pipeline.params import CommParams, ContextParams

from .head_watch import HeadWatch

log = logging.getLogger(__name__)

_ANSWER_S = 1.0  # that a live rank needs at most, to say who it is
_TURN_S = 3.0  # that each standby leaves to the one before it
_CALLED = "a head has called"
# A standby's own flags that say where it stands as a worker, or that are the ring's to decide.
_OF_THE_WORKER = (
    *("role", "rank", "peers", "bind", "listen", "join", "standby", "exchange_port"),
    *("layer_split", *CommParams.options()),
)


class Takeover(NamedTuple):
    """What a standby has, when it stops being a worker."""

    succession: Succession
    listen: str  # where its port was
    checkpoint: Checkpoint
    runner: ModelRunner | None  # with the layers that it has loaded

    def head_params(self, options: Mapping[str, Any]) -> ContextParams:
        """The last head's ring, with this process first and that head as a worker that is lost."""
        known = self.succession
        workers = [
            one for one in (*known.names, *known.absent) if one not in (known.own, known.head)
        ]
        peers = [known.own, *workers, known.head]
        place: dict[str, Any] = {
            "peers": peers,
            "bind": self.listen,
            "name": known.names[known.own],
        }
        if known.shares.keys() >= {*peers}:
            place["layer_split"] = [known.shares[one] for one in peers]
        inherited = pick(known.options, SUCCESSION_OPTIONS) | {"discover_wait": 0}
        return ContextParams.of(**inherited | own_options(options) | place)


def own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a standby's flags that it keeps as the head."""
    return {name: value for name, value in options.items() if name not in _OF_THE_WORKER}


def prepare_model(checkpoint: Checkpoint, params: ContextParams) -> None:
    """Get all that a head needs of the model now, since the hub may be out of reach later."""
    checkpoint.fetch(names := checkpoint.all_tensors())
    verify_download(checkpoint, names)
    load_tokenizer(checkpoint)
    if params.vision != "off" and not params.mmproj:
        from pipeline.model.vision import pull_vision  # with Pillow, which no other worker needs

        with suppress(InputError):  # the head that it becomes says why it takes no images
            pull_vision(checkpoint)
    checkpoint.keep_copies(names, params.quant)
    model_hash(checkpoint)


def _patience(roster: Roster) -> float:
    return min(roster.timeout / 4, _ANSWER_S)


class Standby:
    """Decides when this worker becomes the head. `tick` is for the reactor thread.

    `server` is where it serves HTTP, and `page_pass` lets the head's page call it there.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        watch: HeadWatch,
        checkpoint: Checkpoint,
        server: Address,
        page_pass: str,
    ) -> None:
        is_reachable = endpoint.address_book.is_private or not ip_address(server.host).is_loopback
        if not is_reachable:
            log.warning("as the head it would serve this machine alone; see --serve HOST:PORT")
        endpoint.standby = StandbyOffer(
            model_hash(checkpoint), server.port * is_reachable, page_pass
        )
        self._endpoint, self._watch, self._checkpoint = endpoint, watch, checkpoint
        self.won: Succession | None = None  # once it is to take over
        self._known: int | None = None  # the run that it last said it stands by for
        self._due: float | None = None  # while the head is lost, when to try next
        self._is_trying = self._has_waited = False

    def tick(self) -> None:
        roster, now = self._watch.roster, time.monotonic()
        if not (roster and (succession := roster.succession)):
            return
        if roster.run != self._known:
            self._known = roster.run
            log.info("standing by for the head, %s", roster.head)
            threading.Thread(target=self._quantise, args=[succession], daemon=True).start()
        silence = 1 - _patience(roster) / roster.timeout  # the call takes the rest of the timeout
        if not self._watch.is_lost(silence):
            self._due, self._has_waited = None, False
        elif self._due is None:
            self._due = now + _TURN_S * succession.turn
        if self._due is not None and now >= self._due and not self._is_trying:
            self._is_trying = True
            threading.Thread(target=self._try, args=[roster], name="standby", daemon=True).start()

    def _quantise(self, succession: Succession) -> None:
        checkpoint, quant = self._checkpoint, succession.options.get("quant")
        with suppress(PipelineError):  # which the takeover would report
            if quant in ("q8_0", "q4_0"):
                checkpoint.keep_copies(checkpoint.all_tensors(), quant)

    def _try(self, roster: Roster) -> None:
        obstacle = "it cannot tell whether the head is alive"
        try:
            obstacle = self._obstacle(roster)
        finally:
            self._endpoint.reactor.call_soon(partial(self._conclude, roster, obstacle))

    def _conclude(self, roster: Roster, obstacle: str) -> None:
        assert roster.succession
        self._is_trying, self._due = False, time.monotonic() + min(roster.timeout / 2, _TURN_S)
        if self._watch.roster is not roster:  # it may have said goodbye meanwhile
            obstacle = obstacle or _CALLED
        if not obstacle and roster.run not in self._endpoint.replaced:
            log.warning("taking over from the head, %s", roster.head)
            self._watch.depose(roster.run, self._name(roster.succession))
            self.won = roster.succession
        elif obstacle and not self._has_waited:
            self._has_waited = True
            log.warning("not taking over, since %s", obstacle)

    def _obstacle(self, roster: Roster) -> str:
        """Why this worker must not take over now. If nothing, the others expect it to."""
        succession = roster.succession
        assert succession
        has_ended = self._watch.has_failed or self._refuses(succession.head)
        if not has_ended and self._ask_head(succession.head, _patience(roster)):
            return "a head answers at its address"
        if self._watch.roster is not roster:
            return _CALLED
        if not self._has_waited:
            log.warning("the head, %s, is lost; preparing to take over", roster.head)
        name = self._name(succession)
        others = [one for one in succession.names if one not in (succession.head, succession.own)]
        with ThreadPoolExecutor(32, "standby") as pool:
            answers = list(pool.map(partial(self._ask_worker, Depose(roster.run, name)), others))
        if name in answers:
            return ""
        if rival := next(filter(None, answers), None):
            return f"{rival} has"
        if "" in answers:
            return "other workers still follow a head"
        return "" if has_ended or not others else "it reaches neither the head nor any worker"

    @staticmethod
    def _name(succession: Succession) -> str:
        return rank_name(succession.names[succession.own], succession.own)

    def _refuses(self, address: str) -> bool:
        """Whether the machine itself says that nothing listens there, which no cable can feign."""
        try:
            socket.create_connection(
                self._endpoint.address_book.dial(address), _ANSWER_S / 2
            ).close()
        except (OSError, PipelineError) as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def _ask_head(self, address: str, timeout: float) -> Identity | None:
        with suppress(PipelineError), self._call(address, timeout) as call:
            return call.ask(Tag.HELLO).read(Identity)
        return None

    def _ask_worker(self, depose: Depose, address: str) -> str | None:
        """Whom it takes for the successor: "" for nobody, and None if it does not answer."""
        with suppress(PipelineError), self._call(address, _ANSWER_S) as call:
            return call.ask(Tag.DEPOSE, depose).read(Deposed).successor
        return None

    def _call(self, address: str, timeout: float) -> Call:
        return Call(self._endpoint.address_book.dial(address), self._endpoint.key, timeout)
