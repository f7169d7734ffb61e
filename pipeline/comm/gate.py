"""Who may connect to a rank's port and how, and what its log says of those who may not."""

import logging
import time
from collections.abc import Callable
from typing import Any

import zmq

from pipeline.address import Address

from .handshake import GIVE_A_KEY, new_monitor, read_monitor
from .keys import ClusterKey, published_key
from .network import IP, caller_ip, is_loopback

log = logging.getLogger(__name__)

_REPEAT_S = 10.0  # a refused caller tries again ten times a second
_MAX_REMEMBERED = 1024
_HANDSHAKE_MS = 10_000  # for which a caller that says nothing may hold a descriptor


class Gate:
    """Judges each connection to a port, by its key and its address.

    Make it before the port binds. Its owner polls `requests` and `failures`.
    """

    def __init__(
        self, port: "zmq.Socket[Any]", key: ClusterKey | None, admits: Callable[[IP], bool]
    ) -> None:
        self._port, self._key, self._admits = port, key, admits
        self._said: dict[str, float] = {}
        self._in_clear: set[str] = set()  # endpoints
        # ZeroMQ asks this socket about each connection, before it accepts any message from it.
        self.requests: zmq.Socket[bytes] = port.context.socket(zmq.REP)
        self.requests.linger = 0
        self.requests.bind("inproc://zeromq.zap.01")
        port.zap_domain = b"ring"
        port.handshake_ivl = _HANDSHAKE_MS
        self.failures = new_monitor(port, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)

    def prepare(self, address: Address, forwarded: bool) -> None:
        """Before each bind. Only an address that no other machine reaches goes unencrypted."""
        if self._key or forwarded or not caller_ip(address.host).is_loopback:
            (self._key or published_key()).secure_port(self._port)
        else:
            self._port.curve_server = False
            self._in_clear.add(f"tcp://{address}")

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
        _, cause, endpoint = read_monitor(self.failures)
        has_another_key = cause == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
        mismatch = cause == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
        if self._key and has_another_key:
            self._warn(
                "refused a connection: wrong cluster key, or none. The caller does not hold this "
                f"rank's, whose fingerprint is {self._key.fingerprint}."
            )
        elif self._key and mismatch:
            self._warn("refused a connection: missing cluster key. The caller has none.")
        elif has_another_key or (mismatch and endpoint in self._in_clear):
            self._warn(
                "refused a connection: missing cluster key. The caller has one, and this rank has "
                f"none: give it by {GIVE_A_KEY}."
            )
        elif mismatch and not _is_on_loopback(endpoint):  # where it will try again, encrypted
            self._warn(
                "refused a connection that was not encrypted. If the caller is of an earlier "
                "release, upgrade it."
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


def _is_on_loopback(endpoint: str) -> bool:
    """The endpoint is empty if the caller left before it could be read."""
    host = endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    return not host or is_loopback(host)
