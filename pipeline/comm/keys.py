"""The cluster key: one secret that every machine holds, and the keys that are derived from it."""

import functools
import hashlib
import hmac
import json
import logging
import os
import re
import secrets
import stat
from typing import Self

import zmq
from zmq.utils import z85

from pipeline.errors import InputError
from pipeline.params import ContextParams
from pipeline.system.files import anyone_may_read

log = logging.getLogger(__name__)

KEY_VARIABLE = "PIPELINE_CLUSTER_KEY"
_PREFIX = "pipeline-key-"
_VERSION = 1
_MAX_FILE_BYTES = 4096


class ClusterKey:
    """A cluster's secret. It prints as its fingerprint, so no log or traceback can hold it."""

    def __init__(self, secret: bytes) -> None:
        if not zmq.has("curve"):
            raise InputError("encryption needs CURVE, which this pyzmq lacks: install its wheel")
        self._secret = secret
        self.fingerprint = self.sign("fingerprint")[:4].hex()
        # Ports and callers have a CURVE pair each, so that no message can be turned round.
        self._port_secret = z85.encode(self.sign("port"))
        self._caller_secret = z85.encode(self.sign("caller"))
        self._port_public = zmq.curve_public(self._port_secret)
        self._caller_public = zmq.curve_public(self._caller_secret)

    def __repr__(self) -> str:
        return f"ClusterKey({self.fingerprint})"

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(32))

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        """An error names `source`, and never quotes the text."""
        lines = [line.strip() for line in text.lstrip("\ufeff").splitlines()]
        lines = [line for line in lines if line and not line.startswith("#")]
        match = re.fullmatch(rf"{_PREFIX}([0-9]{{1,4}})-(.*)", lines[0]) if lines else None
        if not match:
            raise InputError(f"{source} is no cluster key. Make one with pipeline-ctl keygen FILE.")
        if int(match[1]) != _VERSION:
            raise InputError(
                f"{source} is a key of format {match[1]}, and this release reads format "
                f"{_VERSION}. Upgrade pipeline-run."
            )
        if len(lines) > 1:
            raise InputError(f"{source} must hold one key on one line, but has {len(lines)} lines")
        if re.fullmatch("[0-9a-f]{72}", match[2]):
            key = cls(bytes.fromhex(match[2][:64]))
            if key.reveal() == lines[0]:
                return key
        raise InputError(f"{source} is a damaged key: it was cut short or changed. Copy it again.")

    def reveal(self) -> str:
        """The secret as users store it: the format, 32 bytes and a checksum."""
        checksum = hashlib.sha256(self._secret).digest()[:4]
        return f"{_PREFIX}{_VERSION}-{(self._secret + checksum).hex()}"

    def sign(self, purpose: str, data: bytes = b"") -> bytes:
        """32 bytes that only a holder can make, and that tell nothing of the key."""
        return hmac.digest(self._secret, purpose.encode() + b"\0" + data, "sha256")

    def secure_port(self, port: "zmq.Socket[bytes]") -> None:
        """This alone admits whoever knows the port's public key: ask `is_holder` too."""
        port.curve_server = True
        port.curve_secretkey = self._port_secret

    def secure_caller(self, caller: "zmq.Socket[bytes]") -> None:
        caller.curve_serverkey = self._port_public
        caller.curve_publickey = self._caller_public
        caller.curve_secretkey = self._caller_secret

    def is_holder(self, public_key: bytes) -> bool:
        """Takes the 32 bytes of the key whose secret a caller has proved to have."""
        return hmac.compare_digest(public_key, z85.decode(self._caller_public))


@functools.cache
def published_key() -> ClusterKey:
    """What a rank with no key encrypts by. Everyone has it, so it admits nobody.

    It still hides the traffic from a listener, since CURVE makes fresh keys for each connection.
    Its secret is not 32 bytes long, so no key file can hold it.
    """
    return ClusterKey(b"pipeline-run")


def key_of(params: ContextParams) -> ClusterKey | None:
    return find_key(params.cluster_key)


def find_key(path: str | None) -> ClusterKey | None:
    """The key in this file, or else the environment's, which may be a key or a file's name."""
    if path:
        return read_key_file(path)
    value = os.environ.get(KEY_VARIABLE)
    if value is None:
        return None
    if not value.strip():  # as after `$(cat missing.key)`, which must not open a ring to strangers
        raise InputError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to run without one.")
    if _PREFIX in value and not os.path.exists(value):
        return ClusterKey.parse(value, KEY_VARIABLE)
    return _read(value, f"the file that {KEY_VARIABLE} names")  # which may be a part of a key


def read_key_file(path: str) -> ClusterKey:
    if re.search(rf"{_PREFIX}[0-9]+-[0-9a-f]{{16}}", path):
        raise InputError(
            "a key was given in place of its file's name, but any user can read a command line. "
            f"The key itself may go in {KEY_VARIABLE}."
        )
    return _read(path, path)


def create_key_file(path: str) -> ClusterKey:
    key, path = ClusterKey.generate(), os.path.expanduser(path)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w") as file:
                file.write(f"{key.reveal()}\n")
                file.flush()
                os.fsync(descriptor)
        except BaseException:
            os.unlink(path)
            raise
    except FileExistsError:
        raise InputError(f"{path} exists, and is left as it is. Name a new file.") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return key


def _read(path: str, source: str) -> ClusterKey:
    path = os.path.expanduser(path)
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):  # a pipe could be read only once, and by one rank of --local
            raise InputError(f"{source} is not a plain file. A key may also go in {KEY_VARIABLE}.")
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the cluster key from {source}: {error.strerror}") from None
    text = data.decode(json.detect_encoding(data), "replace")
    key = ClusterKey.parse(text if len(data) <= _MAX_FILE_BYTES else "", source)
    if anyone_may_read(mode):
        _warn_once(f"every user of this machine may read the cluster key: run chmod 600 {path}")
    return key


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
