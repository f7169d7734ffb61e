"""Who may connect to a rank's port, and what its log says of those who may not."""

import logging
import time
from collections.abc import Callable
from typing import Any

import zmq

from .handshake import GIVE_A_KEY, new_monitor, read_monitor
from .keys import ClusterKey
from .network import IP, caller_ip

log = logging.getLogger(__name__)

_REPEAT_S = 10.0  # a refused caller tries again ten times a second
_MAX_REMEMBERED = 1024


class Gate:
    """Make one before the port binds. Its owner polls `requests` and `failures`."""

    def __init__(
        self, port: "zmq.Socket[Any]", key: ClusterKey | None, admits: Callable[[IP], bool]
    ) -> None:
        self._port, self._key, self._admits = port, key, admits
        self._said: dict[str, float] = {}
        # ZeroMQ asks this socket about each connection, before it accepts any message from it.
        self.requests: zmq.Socket[bytes] = port.context.socket(zmq.REP)
        self.requests.linger = 0
        self.requests.bind("inproc://zeromq.zap.01")
        port.zap_domain = b"ring"
        self.failures = new_monitor(port, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)

    def judge(self) -> None:
        version, request, _, address, _, mechanism, *credentials = self.requests.recv_multipart()
        try:
            ip = caller_ip(address.decode())
        except ValueError:  # the caller left before its address could be read
            ip = None
        status = b"400"
        if self._key and not (mechanism == b"CURVE" and self._key.is_holder(credentials[0])):
            self._warn(f"refused a connection from {ip}, which does not hold the cluster key")
        elif ip and self._admits(ip):
            status = b"200"
        elif ip:
            self._warn(f"refused a connection from {ip}, which is not in --peers or --allow-from")
        self.requests.send_multipart([version, request, status, b"", b"", b""])

    def report_failure(self) -> None:
        """These callers never come as far as `judge`, so ZeroMQ does not give their addresses."""
        _, cause = read_monitor(self.failures)
        if cause == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC and self._key:
            self._warn(
                "refused a connection: wrong cluster key. The caller's is not this rank's, whose "
                f"fingerprint is {self._key.fingerprint}."
            )
        elif cause == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH and self._key:
            self._warn("refused a connection: missing cluster key. The caller has none.")
        elif cause == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
            self._warn(
                "refused a connection: missing cluster key. The caller has one, and this rank has "
                f"none: give it by {GIVE_A_KEY}."
            )

    def close(self) -> None:
        self._port.monitor(None)

    def _warn(self, text: str) -> None:
        now = time.monotonic()
        if now >= self._said.get(text, now):
            if len(self._said) >= _MAX_REMEMBERED:
                self._said.clear()
            self._said[text] = now + _REPEAT_S
            log.warning("%s", text)
