"""Heartbeats, by which a rank notices that another has died, frozen or been cut off."""

import time
from collections import deque

from pipeline.cluster.protocol import Hello, Tag
from pipeline.comm.handshake import Refusal
from pipeline.comm.reactor import Changed, Event, Garbled, Received
from pipeline.comm.wire import VersionError
from pipeline.errors import RingError

from .endpoint import Endpoint


def ping_interval(timeout: float) -> float:
    return min(timeout / 8, 1.0)


class Heartbeat:
    """A connection on which one rank is pinged. Once it has answered, its loss is a RingError.

    The pings are ours, on a connection of their own. ZeroMQ's heartbeats would wait behind a large
    batch, and are answered even by a process whose Python has hung.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        address: str,
        name: str,
        link: str,
        timeout: float,
        ping: Hello | None = None,
    ) -> None:
        self.name, self.link = name, link
        self.connection = endpoint.reactor.dial(endpoint.address_book.dial(address))
        self.answered = False
        self._timeout, self._ping = timeout, ping
        self._next_ping = 0.0
        self._unanswered_since: float | None = None
        self.round_trips: deque[float] = deque(maxlen=5)  # if the rank speaks only when pinged

    def notice(self, event: Event) -> None:
        """Take an event from this heartbeat's connection."""
        match event:
            case Received():
                if self._unanswered_since:
                    self.round_trips.append(time.monotonic() - self._unanswered_since)
                self.answered = True
                self._unanswered_since = None
            case Changed(state="connected"):
                self.connection.send(Tag.PING, self._ping)
            case Changed(refusal=Refusal() as refusal):
                raise RingError(refusal.explain(self.name))
            case Changed(state="disconnected") if self.answered:
                raise RingError(f"{self.name} is lost: its connection closed ({self.link})")
            case Garbled(error=VersionError() as error):
                raise RingError(f"{self.name} refuses: {error}. Install one version on all ranks.")
            case Garbled(error=error):
                raise RingError(f"{self.name} sent a malformed message: {error}")

    def tick(self) -> None:
        """Call at least every ping interval."""
        if not self.answered:
            return
        # Silence counts from a ping, so that this process's own pause is never blamed on another.
        # The rank may have gone an interval before that ping, and this is called an interval late.
        now, interval = time.monotonic(), ping_interval(self._timeout)
        if self._unanswered_since and now - self._unanswered_since > self._timeout - 2.5 * interval:
            raise RingError(
                f"{self.name} is lost: no answer within --peer-timeout of {self._timeout:g} s "
                f"({self.link}). It is frozen, or the network is down."
            )
        if now >= self._next_ping:
            self._next_ping = now + interval * 0.9
            self._unanswered_since = self._unanswered_since or now
            self.connection.send(Tag.PING, self._ping)
