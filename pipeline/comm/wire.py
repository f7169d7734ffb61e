"""The wire format. A message is one ZeroMQ multipart: a tag, a msgpack header, then payloads.

Nothing is pickled, and every size is checked against the payload and the limits below before
anything is allocated for it.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any, Protocol

import msgpack
import numpy as np
import zmq
import zmq.asyncio
from msgspec import Meta, Raw, Struct

from pipeline.errors import InputError, WireError
from pipeline.params import CommParams

from . import schema
from .codecs import payloads
from .codecs.datatypes import AUTO, Datatype, discover, resolve
from .codecs.payloads import MAX_VALUES, NOWHERE, Floats, Place
from .schema import Count, Kind

PROTOCOL_VERSION = 6
MAX_TAG_BYTES = 64
MAX_HEADER_BYTES = 4 << 20
MAX_ITEMS = 1 << 16  # in a list or a map of a header
MAX_TENSORS = 4096  # a plugin codes each span of a batch as a tensor of its own
MAX_DIMENSIONS = 8
# ZeroMQ has one size limit for a connection's frames, before its caller is admitted and after. So
# the limit is small, and a longer frame travels in fragments.
FRAGMENT_BYTES = 64 << 10

_PLAIN = CommParams()
# Plain integers, and the socket's own calls: pyzmq's enums and multipart helpers cost more than the
# sending does.
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

Frame = bytes | bytearray | memoryview
AnyMeta = Mapping[str, Any] | Struct | None  # anything that msgpack can carry, or a typed message


class Sender(Protocol):
    """What `send_tensors` sends on: a plain zmq.Socket, a Connection or a Call."""

    def send_multipart(self, frames: list[bytes], /) -> object: ...


class Receiver(Protocol):
    """What `recv_tensors` receives from: a plain zmq.Socket, an Inbox or a Call."""

    def recv_multipart(self) -> list[bytes]: ...
    def poll(self, timeout: int | None, /) -> int: ...


class Inbox(deque[list[bytes]]):
    """Messages that one thread has taken off a socket, for another to receive. It never waits."""

    _bytes_in = _bytes_out = 0  # each has one writer, so neither needs a lock

    @property
    def waiting_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    def put(self, frames: list[bytes]) -> None:
        self._bytes_in += sum(map(len, frames))
        self.append(frames)

    def recv_multipart(self) -> list[bytes]:
        frames = self.popleft()
        self._bytes_out += sum(map(len, frames))
        return frames

    def poll(self, timeout: int | None, /) -> int:
        return len(self)


class VersionError(WireError):
    """The peer speaks another version of the protocol."""

    def __init__(self, theirs: int) -> None:
        super().__init__(f"protocol version {theirs} there, {PROTOCOL_VERSION} here")
        self.theirs = theirs


class TensorHeader(Struct, omit_defaults=True):
    """What a message's header says of one payload."""

    name: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]
    datatype: str
    lz4: Count = 0  # the payload's size once unpacked, if it is an LZ4 block


class Version(Struct):
    """The one field that the header has in every version of the protocol."""

    version: int


class Header(Version):
    """The second frame of every message."""

    meta: Raw
    tensors: Annotated[list[TensorHeader], Meta(max_length=MAX_TENSORS)]


class Part(Struct):
    """A tensor that is sent with its own datatype, whatever the message's CommParams name."""

    values: np.ndarray
    datatype: Datatype
    place: Place = NOWHERE


@dataclass(frozen=True)
class Message:
    """A message as it was received."""

    tag: str
    tensors: dict[str, Floats]  # float32, whatever they travelled as
    datatypes: dict[str, str]  # what each travelled as
    meta: dict[str, Any]

    def read(self, kind: type[Kind]) -> Kind:
        """`meta` as a typed message. Raises WireError if it is not one of that kind."""
        return schema.read(self.meta, kind)


# Sees a message's meta and tensors before any payload is decoded, and may raise WireError. It
# returns each tensor's Place, or nothing if no plugin needs them.
HeaderCheck = Callable[[dict[str, Any], list[TensorHeader]], Sequence[Place]]


def send_tensors(
    link: Sender,
    tag: str,
    tensors: Mapping[str, Any],
    comm_params: CommParams | None = None,
    *,
    meta: AnyMeta = None,
    before_send: Callable[[int], None] | None = None,
) -> int:
    """Send named numpy arrays or torch tensors as one message. Returns the payloads' bytes.

    A row is the last axis. `meta` is anything that msgpack can carry. `before_send` is called with
    those bytes once the tensors are encoded.
    """
    _refuse_asyncio(link)
    frames = pack(tag, tensors, comm_params, meta)
    size = sum(map(len, frames[2:]))
    if before_send:
        before_send(size)
    link.send_multipart(frames)
    return size


def recv_tensors(
    link: Receiver, timeout: float | None = None, *, before_decode: HeaderCheck | None = None
) -> Message:
    """The next message. Raises TimeoutError after `timeout` seconds, or WireError for a bad one."""
    _refuse_asyncio(link)
    discover()  # now, so that what is loaded never depends on what a peer sends
    if not link.poll(None if timeout is None else math.ceil(max(timeout, 0) * 1000)):
        raise TimeoutError(f"no message came within {timeout:g} s")
    return unpack(link.recv_multipart(), before_decode)


def _refuse_asyncio(link: object) -> None:
    if isinstance(link, zmq.asyncio.Socket):
        raise InputError("the link must be a plain zmq.Socket; from asyncio, use to_thread")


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
        more = fragment.more
        if more and len(fragment) >= FRAGMENT_BYTES:
            fragments.append(fragment.buffer)
        elif fragments:
            frames.append(b"".join([*fragments, fragment.buffer]))
            fragments.clear()
        else:
            frames.append(fragment.bytes)
    return frames


def pack(
    tag: str,
    tensors: Mapping[str, Any],
    comm_params: CommParams | None = None,
    meta: AnyMeta = None,
) -> list[bytes]:
    """A message's frames."""
    if not isinstance(tag, str) or not 0 < len(tag_frame := tag.encode()) <= MAX_TAG_BYTES:
        raise InputError(f"a tag is text of 1 to {MAX_TAG_BYTES} bytes, not {tag!r:.80}")
    if not isinstance(tensors, (dict, Mapping)):  # a dict is told without running any Python
        raise InputError("tensors must be a mapping from names to arrays")
    params = _PLAIN if comm_params is None else _checked(comm_params)
    frames, entries, parts = [tag_frame, b""], [], []
    for name, part in tensors.items():
        if not isinstance(name, str):
            raise InputError("tensors must be a mapping from names to arrays")
        if not isinstance(part, Part):
            part = Part(_as_array(name, part), resolve(params.datatype))
        entries.append(entry := TensorHeader(name, part.values.shape, part.datatype.text))
        parts.append((entry, part))
    _check_sizes(entries, InputError)
    for entry, part in parts:
        payload = b""
        if part.values.size:
            rows = np.ascontiguousarray(part.values, np.float32)
            rows = rows if rows.ndim == 2 else rows.reshape(-1, rows.shape[-1])
            payload, entry.lz4 = payloads.encode(part.datatype, rows, params, part.place)
        frames.append(payload)
    try:
        packed: Any = Raw(msgpack.packb(meta)) if isinstance(meta, Mapping) else meta or {}
        frames[1] = header = schema.encode(Header(PROTOCOL_VERSION, packed, entries))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"meta cannot be sent: {error}") from None
    if len(header) > MAX_HEADER_BYTES:
        raise InputError(f"the header has {len(header)} bytes; the limit is {MAX_HEADER_BYTES}")
    return frames


@lru_cache(maxsize=32)
def _checked(params: CommParams) -> CommParams:
    """The options are checked again at use, in case they were changed after they were made."""
    params = replace(params)
    if params.datatype == AUTO or "/" in params.datatype:
        raise InputError(f"{params.datatype} is for the links of a ring; name one datatype here")
    return params


def _as_array(name: str, tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # torch's, which numpy cannot take as bfloat16 or from a GPU
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
    array = np.asarray(tensor)
    if array.dtype.kind != "f":
        raise InputError(f"{name} holds {array.dtype}, but only floats can be sent")
    return array


def _check_sizes(entries: Sequence[TensorHeader], error: type[Exception]) -> None:
    values = 0
    for entry in entries:
        if len(entry.shape) > MAX_DIMENSIONS:
            raise error(f"a tensor has at most {MAX_DIMENSIONS} dimensions")
        # An empty tensor's other sides count, since numpy cannot make one of any shape.
        values += math.prod(filter(None, entry.shape))
    if len(entries) > MAX_TENSORS or values > MAX_VALUES:
        raise error(f"a message has at most {MAX_TENSORS} tensors and {MAX_VALUES} values")


def read_header(frames: Sequence[bytes]) -> tuple[dict[str, Any], list[TensorHeader]]:
    """A message's meta, and what it says of its tensors."""
    if len(frames) < 2 or len(frames[0]) > MAX_TAG_BYTES or len(frames[1]) > MAX_HEADER_BYTES:
        raise WireError("the message does not start with a tag and a header")
    try:
        # This also shows that no list in the meta claims more items than it has bytes for.
        header = schema.decode(frames[1], Header)
    except WireError:  # another version may lay its header out otherwise
        if (version := schema.decode(frames[1], Version).version) != PROTOCOL_VERSION:
            raise VersionError(version) from None
        raise
    if header.version != PROTOCOL_VERSION:
        raise VersionError(header.version)
    try:
        meta = msgpack.unpackb(header.meta, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise WireError(f"the message's meta cannot be read: {error!r:.100}") from None
    if not isinstance(meta, dict):
        raise WireError("the message's meta is not a map")
    return meta, header.tensors


def unpack(frames: Sequence[bytes], before_decode: HeaderCheck | None = None) -> Message:
    """The reverse of `pack`."""
    meta, entries = read_header(frames)
    try:
        message = Message(frames[0].decode(), {}, {}, meta)
    except ValueError as error:
        raise WireError(f"the message's tag cannot be read: {error!r:.100}") from None
    if len(entries) != len(frames) - 2:
        raise WireError(f"the header lists {len(entries)} tensors, but {len(frames) - 2} came")
    _check_sizes(entries, WireError)
    places = before_decode(meta, entries) if before_decode else ()
    for index, entry in enumerate(entries):
        name, place = entry.name, places[index] if places else NOWHERE
        if name in message.tensors:
            raise WireError(f"two tensors are named {name!r:.80}")
        try:
            message.tensors[name] = _decode(entry, frames[2 + index], place)
        except WireError as error:
            raise WireError(f"tensor {name!r:.80} as {entry.datatype!r:.80}: {error}") from error
        message.datatypes[name] = entry.datatype
    return message


def _decode(entry: TensorHeader, payload: bytes, place: Place) -> Floats:
    shape, datatype = entry.shape, payloads.received_type(entry.datatype)
    if size := math.prod(shape):
        width = shape[-1] if shape else 1
        rows = payloads.decode(datatype, payload, entry.lz4, size // width, width, place)
        return rows if len(shape) == 2 else rows.reshape(shape)
    if payload:
        raise WireError("it is empty, but has a payload")
    return np.empty(shape, np.float32)
