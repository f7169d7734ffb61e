"""The wire format. A message is one ZeroMQ multipart: a tag, a msgpack header, then payloads.

Nothing is pickled, and every size is checked against the payload and the limits below before
anything is allocated for it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgpack
import numpy as np
import zmq
import zmq.asyncio

from pipeline.errors import InputError, WireError
from pipeline.params import CommParams

from .codecs import payloads
from .codecs.builtin import Floats
from .codecs.datatypes import AUTO, resolve
from .codecs.payloads import MAX_VALUES
from .codecs.plugins import discover

PROTOCOL_VERSION = 6
MAX_TAG_BYTES = 64
MAX_HEADER_BYTES = 4 << 20
MAX_TENSORS = 64
MAX_DIMENSIONS = 8
# ZeroMQ has one size limit for a connection's frames, before its caller is admitted and after. So
# the limit is small, and a longer frame travels in fragments.
FRAGMENT_BYTES = 64 << 10

_PLAIN = CommParams()
# Plain integers, and the socket's own calls: pyzmq's enums and multipart helpers cost more than the
# sending does.
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

Frame = bytes | bytearray | memoryview


class Link(Protocol):
    """A plain zmq.Socket, or a Call."""

    def send_multipart(self, frames: list[bytes], /) -> object: ...
    def recv_multipart(self) -> list[bytes]: ...
    def poll(self, timeout: int | None, /) -> int: ...


class VersionError(WireError):
    def __init__(self, theirs: int) -> None:
        super().__init__(f"protocol version {theirs} there, {PROTOCOL_VERSION} here")
        self.theirs = theirs


@dataclass(frozen=True)
class Message:
    tag: str
    tensors: dict[str, Floats]  # float32, whatever they travelled as
    datatypes: dict[str, str]  # what each travelled as
    meta: dict[str, Any]


def send_tensors(
    link: Link,
    tag: str,
    tensors: Mapping[str, Any],
    comm_params: CommParams | None = None,
    *,
    meta: Mapping[str, Any] | None = None,
) -> int:
    """Send named numpy arrays or torch tensors as one message. Returns the payloads' bytes.

    A row is the last axis. `meta` is anything that msgpack can carry.
    """
    frames = pack(tag, tensors, comm_params, meta)
    _blocking(link).send_multipart(frames)
    return sum(map(len, frames[2:]))


def recv_tensors(link: Link, timeout: float | None = None) -> Message:
    """The next message. Raises TimeoutError after `timeout` seconds, or WireError for a bad one."""
    discover()  # now, so that what is loaded never depends on what a peer sends
    if not _blocking(link).poll(None if timeout is None else math.ceil(max(timeout, 0) * 1000)):
        raise TimeoutError(f"no message came within {timeout:g} s")
    return unpack(link.recv_multipart())


def _blocking(link: Link) -> Link:
    if isinstance(link, zmq.asyncio.Socket):
        raise InputError("the link must be a plain zmq.Socket; from asyncio, use to_thread")
    return link


def put_frames(socket: "zmq.Socket[bytes]", frames: Sequence[Frame]) -> None:
    """Queue all of a message, or none of it and raise zmq.Again.

    A frame goes as fragments of FRAGMENT_BYTES, and ends with a shorter one, which may be empty.
    """
    send, last = socket.send, len(frames) - 1
    for index, frame in enumerate(frames):
        rest = memoryview(frame).cast("B")
        while len(rest) >= FRAGMENT_BYTES:
            send(rest[:FRAGMENT_BYTES], _MORE)
            rest = rest[FRAGMENT_BYTES:]
        send(rest, _LAST if index == last else _MORE)


def take_frames(socket: "zmq.Socket[bytes]") -> list[bytes]:
    frames, fragments, more = [], [], True
    while more:
        fragment = socket.recv(0, False)
        fragments.append(fragment.buffer)
        more = fragment.more
        if len(fragment) < FRAGMENT_BYTES or not more:
            frames.append(b"".join(fragments))
            fragments.clear()
    return frames


def pack(
    tag: str,
    tensors: Mapping[str, Any],
    comm_params: CommParams | None = None,
    meta: Mapping[str, Any] | None = None,
) -> list[bytes]:
    if not isinstance(tag, str) or not 0 < len(tag.encode()) <= MAX_TAG_BYTES:
        raise InputError(f"a tag is text of 1 to {MAX_TAG_BYTES} bytes, not {tag!r:.80}")
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise InputError("tensors must be a mapping from names to arrays")
    params = _PLAIN if comm_params is None else replace(comm_params)  # which checks them again
    if params.datatype == AUTO or "/" in params.datatype:
        raise InputError(f"{params.datatype} is for the links of a ring; name one datatype here")
    datatype = resolve(params.datatype)
    arrays = {name: _as_array(name, tensor) for name, tensor in tensors.items()}
    _check_shapes([array.shape for array in arrays.values()], InputError)
    entries, frames = [], []
    for name, array in arrays.items():
        entry: dict[str, Any] = {"name": name, "shape": array.shape, "datatype": datatype.text}
        payload = b""
        if array.size:
            rows = np.ascontiguousarray(array, np.float32).reshape(_rows_and_width(array.shape))
            payload, size = payloads.encode(datatype, rows, params)
            if size:
                entry["lz4"] = size
        entries.append(entry)
        frames.append(payload)
    try:
        header = msgpack.packb(
            {"version": PROTOCOL_VERSION, "meta": meta or {}, "tensors": entries}
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"meta cannot be sent: {error}") from None
    if len(header) > MAX_HEADER_BYTES:
        raise InputError(f"the header has {len(header)} bytes; the limit is {MAX_HEADER_BYTES}")
    return [tag.encode(), header, *frames]


def _as_array(name: str, tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # torch's, which numpy cannot take as bfloat16 or from a GPU
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
    array = np.asarray(tensor)
    if array.dtype.kind != "f":
        raise InputError(f"{name} holds {array.dtype}, but only floats can be sent")
    return array


def _rows_and_width(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def _check_shapes(shapes: Sequence[Sequence[int]], error: type[Exception]) -> None:
    if len(shapes) > MAX_TENSORS or any(len(shape) > MAX_DIMENSIONS for shape in shapes):
        raise error(f"a message has at most {MAX_TENSORS} tensors of {MAX_DIMENSIONS} dimensions")
    if sum(math.prod(size or 1 for size in shape) for shape in shapes) > MAX_VALUES:
        raise error(f"a message has at most {MAX_VALUES} values")


def read_header(frames: Sequence[bytes]) -> Any:
    if len(frames) < 2 or len(frames[0]) > MAX_TAG_BYTES or len(frames[1]) > MAX_HEADER_BYTES:
        raise WireError("the message does not start with a tag and a header")
    try:
        return msgpack.unpackb(frames[1], max_array_len=1 << 16, max_map_len=1 << 16)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise WireError(f"the message's header cannot be read: {error!r:.100}") from None


def unpack(frames: Sequence[bytes]) -> Message:
    header = read_header(frames)
    try:
        tag = frames[0].decode()
    except ValueError as error:
        raise WireError(f"the message's tag cannot be read: {error!r:.100}") from None
    if (version := field(header, "version", int)) != PROTOCOL_VERSION:
        raise VersionError(version)
    entries = field(header, "tensors", list)
    if len(entries) != len(frames) - 2:
        raise WireError(f"the header lists {len(entries)} tensors, but {len(frames) - 2} came")
    shapes = [field(entry, "shape", list) for entry in entries]
    if not all(type(size) is int and size >= 0 for shape in shapes for size in shape):
        raise WireError("a tensor's shape is not a list of sizes")
    _check_shapes(shapes, WireError)
    message = Message(tag, {}, {}, field(header, "meta", dict))
    for entry, payload in zip(entries, frames[2:], strict=True):
        name, datatype = field(entry, "name", str), field(entry, "datatype", str)
        if name in message.tensors:
            raise WireError(f"two tensors are named {name!r:.80}")
        try:
            message.tensors[name] = _decode(entry, payload)
        except WireError as error:
            raise WireError(f"tensor {name!r:.80} as {datatype!r:.40}: {error}") from None
        message.datatypes[name] = datatype
    return message


def _decode(entry: dict[str, Any], payload: bytes) -> Floats:
    shape = entry["shape"]
    rows, width = _rows_and_width(shape)
    datatype = payloads.received_type(entry["datatype"])
    if rows and width:
        size = field(entry, "lz4", int) if "lz4" in entry else 0
        return payloads.decode(datatype, payload, size, rows, width).reshape(shape)
    if payload:
        raise WireError("it is empty, but has a payload")
    return np.empty(shape, np.float32)


def field(record: object, key: str, kind: type) -> Any:
    """A value from a peer's header, which must be there and of this type."""
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise WireError(f"the header's {key!r} is missing or is not a {kind.__name__}")
    return value
