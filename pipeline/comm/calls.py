"""A blocking connection to a rank's port, for a thread that asks and then waits for the answer."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

import zmq

from pipeline.address import Address, parse_address
from pipeline.errors import RingError, WireError

from .handshake import FAILED, Dealer, Refusal, read_monitor
from .keys import ClusterKey
from .network import resolve
from .wire import AnyMeta, Frame, Message, VersionError, pack, take_frames, unpack

_CHECK_EVERY_MS = 50
_QUEUED = 16  # messages. Then sending waits, which bounds the memory of a long transfer
_PING, _PONG = "ping", b"pong"
_IN, _OUT = int(zmq.POLLIN), int(zmq.POLLOUT)


class CallRefused(RingError):
    """The rank is there, but keeps this caller out. Trying again will not help."""


class Call:
    """A blocking connection to a rank's port, for one thread at a time.

    It connects in the background, so errors come with its first use.

    No wait outlasts `timeout` seconds, and `check` runs during each, and may raise to stop it. A
    port that is not open yet is an error at once, unless `patient`. After a RingError every use
    raises it again, so that a late answer is never taken for that of the next question.

    With `keep_alive`, an answer may take any time for as long as the port answers pings.
    """

    def __init__(
        self,
        address: Address | str,
        key: ClusterKey | None,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        *,
        patient: bool = False,
        keep_alive: bool = False,
        name: str | None = None,
    ) -> None:
        self.address = parse_address(address) if isinstance(address, str) else address
        self.name = name or str(self.address)  # in errors
        self.timeout = timeout
        self.check = check
        self._patient, self._keep_alive = patient, keep_alive
        self._connected = self._hung_up = False
        self._failure: RingError | None = None
        place = self.address._replace(host=str(resolve(self.address.host)[0]))
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._dealer = Dealer(self._context, place, key, _QUEUED, zmq.EVENT_CONNECT_RETRIED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, tag: str, meta: AnyMeta = None) -> Message:
        """The next message, whatever its tag."""
        self.send(tag, meta)
        return self.receive()

    def send(self, tag: str, meta: AnyMeta = None) -> None:
        self.send_frames(pack(tag, {}, None, meta))

    def send_frames(self, frames: Sequence[Frame]) -> None:
        """The frames' buffers are free to change on return."""
        while True:
            if self._failure:
                raise self._failure
            try:
                return self._dealer.send(frames)
            except zmq.Again:
                self._await(_OUT, self.timeout)

    def receive(self) -> Message:
        try:
            return unpack(self.receive_frames())
        except VersionError as error:
            advice = "Install one version on all ranks."
            self._fail(CallRefused(f"{self.name} refuses: {error}. {advice}"))
        except WireError as error:
            self._fail(RingError(f"{self.name} sent a malformed message: {error}"))

    def receive_frames(self) -> list[bytes]:
        if not self._keep_alive:
            self._await(_IN, self.timeout)
            return take_frames(self._dealer.socket)
        while True:
            if not self._ready(_IN, self.timeout / 4):
                self.send(_PING)
                self._await(_IN, self.timeout * 3 / 4)
            if (frames := take_frames(self._dealer.socket))[0] != _PONG:
                return frames

    # With `poll`, these make it a link for send_tensors and recv_tensors.
    send_multipart = send_frames
    recv_multipart = receive_frames

    def poll(self, timeout: int | None = None) -> bool:
        """Whether a message comes within so many milliseconds. With None, one has to."""
        if timeout is not None:
            return self._ready(_IN, timeout / 1000)
        return True  # the wait, and its error, are left to `recv_multipart`

    def close(self) -> None:
        """What is still queued has a moment to leave."""
        if not self._context.closed:
            self._dealer.close(linger=not self._failure)
            self._context.destroy()
            self._failure = self._failure or RingError(f"the call to {self.name} is closed")

    def _await(self, direction: int, seconds: float) -> None:
        """Wait for `seconds`, which are what is left of the timeout."""
        if self._ready(direction, seconds):
            return
        within = f"within {self.timeout:g} s"
        if self._connected:
            cause = f"gave no answer {within}. It is frozen, or the network is down."
        else:
            cause = f"cannot be reached: no rank answered there {within}"
        self._fail(RingError(f"{self.name} {cause}"))

    def _ready(self, direction: int, seconds: float) -> bool:
        if self._failure:
            raise self._failure
        dealer, deadline = self._dealer, time.monotonic() + seconds
        while True:
            wait = 0 if self._hung_up else math.ceil(min(max(seconds, 0) * 1000, _CHECK_EVERY_MS))
            ready = zmq.zmq_poll([(dealer.monitor, _IN), (dealer.socket, direction)], wait)
            if ready and ready[0][0] is dealer.monitor:
                self._notice(read_monitor(dealer.monitor)[0])
                if dealer.monitor.poll(0) or dealer.socket.poll(0, direction):
                    continue
            elif ready and (direction == _IN or not self._hung_up):  # its last words still count
                return True
            if self._hung_up:
                self._lose()
            self.check()
            if (seconds := deadline - time.monotonic()) <= 0:
                return False

    def _notice(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            if self._connected:  # ZeroMQ has dialled again, and may have reached another process
                self._lose()
            self._connected = True
            self._dealer.forget()
        elif self._connected:
            self._hung_up = True
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._fail(CallRefused(Refusal.ADDRESS.explain(self.name)))
        elif event & FAILED and (cause := self._dealer.diagnose()):
            if isinstance(cause, Refusal):
                self._fail(CallRefused(cause.explain(self.name)))
            self._dealer.adapt()
        elif not self._patient:
            self._fail(RingError(f"{self.name} cannot be reached: no rank listens there"))

    def _lose(self) -> NoReturn:
        self._fail(RingError(f"{self.name} is lost: its connection closed"))

    def _fail(self, error: RingError) -> NoReturn:
        self._failure = error
        raise error from None
