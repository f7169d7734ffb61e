"""The head that a worker follows, in its ring or out of it, and the heads that it no longer does.

A head is replaced only with the consent of a worker that has itself stopped hearing it. That
worker then turns the old head away for good, so two heads never drive it in turn.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from pipeline.cluster.protocol import Depose, Deposed, Detach, Roster, Tag
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import Message
from pipeline.errors import WireError

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 64


class HeadWatch:
    """Keeps the latest roster, and knows whether its head is still heard. For the reactor thread.

    `serves` gives the run whose ring this worker is in, if any. `release` takes it out of the ring
    of a head that has been replaced. `unload` frees its layers.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        serves: Callable[[], int | None],
        release: Callable[[], None],
        unload: Callable[[], None],
    ) -> None:
        self._endpoint, self._serves, self._release, self._unload = (
            endpoint,
            serves,
            release,
            unload,
        )
        self.roster: Roster | None = None
        self.has_failed = False  # the head has said that its run failed
        self._caller: PeerId | None = None
        self._heard = 0.0
        endpoint.route(Tag.ROSTER, self._take_roster)
        endpoint.route(Tag.DEPOSE, self._consider)

    def hear(self, caller: PeerId, message: Message) -> None:
        """Take any message. A head that has dialled again is known by its run."""
        if not (roster := self.roster):
            return
        if message.tag in (Tag.HELLO, Tag.DETACH) and message.meta.get("run") == roster.run:
            self._caller = caller
        if caller == self._caller:
            self._heard = time.monotonic()
            if message.tag == Tag.DETACH:
                with suppress(WireError):
                    self._detached(message.read(Detach), roster)

    def _detached(self, detach: Detach, roster: Roster) -> None:
        if detach.unload:
            self._endpoint.reactor.call_soon(self._unload)  # once the epoch has ended
        if detach.error and roster.succession:
            self.has_failed = True
        else:
            self._forget()

    def is_lost(self, patience: float = 1.0) -> bool:
        """Whether the head has gone, or been silent for this share of its --peer-timeout."""
        if not (self.roster and self._caller):
            return False
        is_silent = time.monotonic() - self._heard > patience * self.roster.timeout
        reactor = self._endpoint.reactor
        return self.has_failed or is_silent or reactor.has_left(self._caller, Tag.PONG)

    def depose(self, run: int, successor: str) -> None:
        replaced = self._endpoint.replaced
        replaced[run] = successor
        if len(replaced) > _MOST_REMEMBERED:
            del replaced[next(iter(replaced))]
        self._release()
        self._forget()

    def _forget(self) -> None:
        self.roster, self._caller, self.has_failed = None, None, False

    def _take_roster(self, caller: PeerId, message: Message) -> None:
        roster, earlier = message.read(Roster), self.roster
        if roster.run in self._endpoint.replaced or self._serves() not in (None, roster.run):
            return
        self._endpoint.address_book.admit("standbys", roster.standbys)
        is_known = earlier and (earlier.run, earlier.left_out) == (roster.run, roster.left_out)
        if roster.left_out and not is_known:
            log.warning("left out by the head, %s: %s", roster.head, roster.left_out)
        self.roster, self._caller, self.has_failed = roster, caller, False
        self._heard = time.monotonic()

    def _consider(self, caller: PeerId, message: Message) -> None:
        """Half the timeout will do, since the standby has waited for all of it."""
        asked, replaced = message.read(Depose), self._endpoint.replaced
        follows = self.roster.run if self.roster else self._serves()
        is_free = follows is None or (follows == asked.run and self.is_lost(0.5))
        if is_free and asked.run not in replaced:
            log.warning("%s takes over from the head", asked.successor)
            self.depose(asked.run, asked.successor)
        self._endpoint.reactor.reply(caller, Tag.DEPOSED, Deposed(replaced.get(asked.run, "")))
