"""Saved sessions: a conversation's state in a file, whose format docs/formats.md gives.

The file is the head's. Dumps go between it and the ranks a piece at a time, by layer number, so
the split does not matter and the head never holds more than a piece of another rank's state.
Messages name a file without its folder, since a server passes them on to its clients.
"""

import base64
import copy
import json
import logging
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from pipeline.cluster.failures import RingFailure
from pipeline.cluster.protocol import Dump, Outcome, Restore, Tag
from pipeline.cluster.rank.admin import alias_of
from pipeline.cluster.rank.rpc import PIECE_BYTES
from pipeline.errors import InputError, PipelineError, RingError, StateError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import BlockConfig
from pipeline.model.files.settings import yarn_attention_factor
from pipeline.model.manifest import model_hash
from pipeline.model.state.sequences import HEAD_BYTES, read_head
from pipeline.params import MAX_CONTEXT
from pipeline.system.files import replacing

from .kv_cache.budget import forked, too_large
from .kv_cache.manager import CacheManager
from .kv_cache.radix_tree import Prefix
from .kv_cache.transfers import StateLostError, StateTransfer
from .lifecycle.builder import RingBuilder
from .prompt_images import DIGEST_BYTES, Digests, with_digests, without_digests
from .request import Pin

log = logging.getLogger(__name__)


VERSION = 2  # has images. A session with none is written as version 1, which is the same
TRIES = 3  # on rings that change meanwhile
MAX_DESCRIPTION_BYTES = 64 << 20
_MAGIC = b"PRSESSN\0"
_START = struct.Struct("<8sIII")  # magic, version, the description's bytes, tokens
_CHECKSUM = struct.Struct("<I")
_SIZE = struct.Struct("<Q")

Messages: TypeAlias = list[dict[str, Any]]  # a role, a content, and perhaps `images`, as bytes


class Identity(NamedTuple):
    """What state was computed by. It serves only a model for which all of this is the same."""

    model_hash: str
    quant: str
    cache_type: str


class Header(NamedTuple):
    """All of a session but its state."""

    model: str  # the model's name, for people
    identity: Identity
    origins: list[str]  # the codecs and cuts that the state went through
    messages: Messages  # of a --chat
    tokens: list[int]
    rope_excess: int = 0  # with which the state was computed
    images: Sequence[tuple[int, int, bytes]] = ()  # each run of rows: its start, stop and digest


class Contents(NamedTuple):
    """Where the dumps are, and what they say of themselves."""

    places: list[tuple[int, int]]  # each layer's offset and size
    committed: int
    rows: int  # the most that a recurrent layer would replay


class RefusedError(InputError):
    """A session file that cannot be used. Nothing has changed."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"the session {path.name} {cause}")


class OutdatedError(RefusedError):
    """A session of this model whose state is of no use. Its `tokens` can be computed again."""

    def __init__(self, path: Path, tokens: list[int]) -> None:
        super().__init__(path, "was saved before this model's configuration was corrected")
        self.tokens = tokens


@contextmanager
def reading(path: Path) -> Iterator[tuple[BinaryIO, Header]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise RefusedError(path, "is not a plain file")
        with path.open("rb") as file:
            yield file, _read_header(path, file)
    except OSError as error:
        raise RefusedError(path, f"cannot be read: {error.strerror}") from None


def read_header(path: Path) -> Header:
    with reading(path) as (_, header):
        return header


def read_contents(path: Path, file: BinaryIO, length: int, layers: int) -> Contents:
    """Find the dumps, from the end of the header on. Only the start of each is read."""
    at, end = file.tell(), os.fstat(file.fileno()).st_size
    places, commits, rows = [], set(), 0
    for layer in range(layers):
        file.seek(at)
        start = file.read(_SIZE.size + HEAD_BYTES)
        at += _SIZE.size
        if len(start) < _SIZE.size or (size := _SIZE.unpack_from(start)[0]) > end - at:
            raise RefusedError(path, f"is cut short in layer {layer}")
        try:
            layout, extent = read_head(layer, start[_SIZE.size :], size)
        except StateError as error:
            raise RefusedError(path, f"is damaged: {error}") from None
        commits.add(extent.committed)
        if extent.length != length or len(commits) > 1:
            raise RefusedError(path, f"is damaged: layer {layer} has other positions than the rest")
        rows = max(rows, length - extent.first if layout.kind.startswith("scan") else 0)
        places.append((at, size))
        at += size
    if at != end:
        raise RefusedError(path, "is damaged: it goes on after its last layer")
    return Contents(places, commits.pop(), rows)


def check_target(path: Path) -> bool:
    """Refuse a place where saving would fail, or destroy something else. Is a session there?"""
    try:
        folder = Path(os.path.realpath(path)).parent
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise RefusedError(path, "is not in a folder that can be written to")
        if not path.exists():
            return False
        if not path.is_file():
            raise RefusedError(path, "is not a plain file")
        with path.open("rb") as file:
            if start := file.read(_START.size):
                _check_start(path, start)
        return bool(start)
    except OSError as error:
        raise RefusedError(path, f"cannot be read: {error.strerror}") from None


@contextmanager
def _writing(path: Path, header: Header) -> Iterator[BinaryIO]:
    """Add each dump after its size. The file appears whole, or what was there stays."""
    target, start = Path(os.path.realpath(path)), _packed(path, header)
    try:
        with replacing(target, 0o600) as file:
            file.write(start)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise PipelineError(
            f"the session {path.name} cannot be written ({error.strerror}), and is left as it was"
        ) from None
    with suppress(OSError):  # not every system can flush a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _packed(path: Path, header: Header) -> bytes:
    fields = header.identity._asdict() | {"long_rope": header.rope_excess, "model": header.model}
    fields |= {"origins": header.origins, "messages": header.messages}
    if has_images := bool(header.images) or any(one.get("images") for one in header.messages):
        fields["images"] = [(start, stop, digest.hex()) for start, stop, digest in header.images]
    text = json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise RefusedError(path, "would have more than 64 MiB of messages and images")
    start = _START.pack(_MAGIC, VERSION if has_images else 1, len(text), len(header.tokens))
    covered = start + text + np.array(header.tokens, "<u4").tobytes()
    return covered + _CHECKSUM.pack(zlib.crc32(covered))


def _check_start(path: Path, start: bytes) -> None:
    if not start.startswith(_MAGIC):
        raise InputError(f"{path.name} is not a saved session, and is left as it is")
    if len(start) == _START.size and not 1 <= (version := _START.unpack(start)[1]) <= VERSION:
        raise RefusedError(
            path, f"has format version {version}, and this release reads 1 to {VERSION}"
        )


def _read_header(path: Path, file: BinaryIO) -> Header:
    _check_start(path, start := file.read(_START.size))
    _, _, described, length = _START.unpack(start.ljust(_START.size, b"\0"))
    size = described + 4 * length
    if _START.size + size + _CHECKSUM.size > os.fstat(file.fileno()).st_size:
        raise RefusedError(path, "is cut short in its header")
    if described > MAX_DESCRIPTION_BYTES or not 0 < length <= MAX_CONTEXT:
        raise RefusedError(path, "is damaged: its header has an impossible size")
    body = file.read(size)
    if file.read(_CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(body, zlib.crc32(start))):
        raise RefusedError(path, "is damaged: the checksum of its header does not match")
    try:
        return _header(json.loads(body[:described]), np.frombuffer(body[described:], "<u4"))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise RefusedError(path, "is damaged: its description is malformed") from None


def _header(fields: Any, tokens: Any) -> Header:
    identity = Identity(*(fields[name] for name in Identity._fields))
    origins = list(fields["origins"])
    messages = [{"role": one["role"], "content": one["content"]} for one in fields["messages"]]
    labels = [fields["model"], *identity, *origins]
    if not all(isinstance(label, str) and label.isprintable() for label in labels):
        raise ValueError
    if not all(isinstance(text, str) for one in messages for text in one.values()):
        raise ValueError
    if not isinstance(excess := fields["long_rope"], int) or not 0 <= excess <= MAX_CONTEXT:
        raise ValueError
    for message, stored in zip(messages, fields["messages"], strict=True):
        if "images" in stored:
            message["images"] = [base64.b64decode(one, validate=True) for one in stored["images"]]
    images = _digests(fields.get("images", ()), len(tokens))
    return Header(
        fields["model"], identity, origins, messages, tokens.tolist(), int(excess), images
    )


def _digests(runs: Any, length: int) -> Digests:
    digests, end = [], 0
    for start, stop, text in runs:
        digest = bytes.fromhex(text)
        if not (type(start) is type(stop) is int and end <= start < stop <= length):
            raise ValueError
        if len(digest) != DIGEST_BYTES:
            raise ValueError
        digests.append((start, end := stop, digest))
    return digests


class SessionManager:
    """Moves state between session files and pinned prefixes, on any caller's thread.

    `with_a_ring` does a job on the compute thread, to which the cache manager belongs.
    """

    def __init__(
        self, builder: RingBuilder, cache_manager: CacheManager, with_a_ring: Callable[..., Any]
    ) -> None:
        self._builder, self._cache_manager, self._with_a_ring = builder, cache_manager, with_a_ring
        self._checkpoint, self._request_queue = builder.checkpoint, builder.request_queue
        self._context = builder.params.context or builder.checkpoint.config.context
        self._name = "".join(filter(str.isprintable, alias_of(builder.checkpoint.name)))
        self._foreign: set[str] = set()  # origins of restored state, which any later may build on

    def save(self, pin: Pin, path: Path, messages: Messages) -> int:
        """Write a conversation's state, and return its length. It may raise StateLostError."""
        identity, manager = self._identity(), self._cache_manager

        def begin() -> tuple[StateTransfer, Header]:
            if not (end := manager.cache.end_of(pin)):
                raise StateLostError
            origins = sorted({str(manager.provenance), *self._foreign})
            tokens, images = without_digests(manager.cache.tokens_of(end))
            excess = end.salt.rope_excess
            header = Header(self._name, identity, origins, messages, tokens, excess, images)
            return manager.transfers.begin_saving(end), header

        transfer, header = self._with_a_ring(begin)
        with self._once_ready(transfer), _writing(path, header) as file:
            for layer in range(self._checkpoint.config.layers):
                self._fetch(transfer, layer, file)
        return len(header.tokens)

    def restore(self, path: Path, solo: bool, user: str = "") -> tuple[Pin, Header]:
        """Load a file's state as the end of a new conversation. Returns its pin and its header."""
        pin, manager = Pin(), self._cache_manager

        def begin() -> StateTransfer:
            budget = manager.cache.budget
            reservation = budget.prefix(forked([], 0, length), contents.committed, 1, contents.rows)
            if not budget.allows(reservation):
                raise RefusedError(path, f"is too large: {too_large(length, budget, reservation)}")
            return manager.transfers.begin_loading(reservation)

        def finish(transfer: StateTransfer) -> None:
            sequence = manager.transfers.fork(transfer, length)
            salt = manager.salt(solo, header.rope_excess, user)
            prefix = Prefix(sequence, salt, contents.committed, length, transfer.reservation, pin)
            manager.cache.insert(with_digests(header.tokens, list(header.images)), prefix)
            self._note_origins(path, header.origins)

        with reading(path) as (file, header):
            length, contents = len(header.tokens), self._checked(path, file, header)
            for left in reversed(range(TRIES)):
                try:
                    with self._once_ready(transfer := self._with_a_ring(begin)):
                        for layer, place in enumerate(contents.places):
                            self._send(transfer, layer, path, file, *place)
                        self._with_a_ring(partial(finish, transfer))
                        return pin, header
                except StateLostError:
                    if left:
                        log.info("the ring has changed, so %s is restored again", path.name)
        raise RingError(f"the ring changed {TRIES} times while {path.name} was being restored")

    def unpin(self, pin: Pin) -> int:
        """Unpin a conversation. Returns how many of its tokens any prompt can now reuse."""

        def job() -> int:
            cache = self._cache_manager.cache
            if not (end := cache.end_of(pin)):
                return 0
            tokens = cache.tokens_of(end)
            cache.unpin(pin)
            return cache.find(tokens, end.salt, None).position

        return int(self._with_a_ring(job))

    def can_rewind(self, pin: Pin, position: int) -> bool:
        """Whether a conversation's state, if saved now, could go on from that position."""
        end = self._with_a_ring(lambda: self._cache_manager.cache.end_of(pin))
        return end is not None and end.committed <= position

    def _note_origins(self, path: Path, origins: list[str]) -> None:
        ours = str(self._cache_manager.provenance)
        if foreign := [one for one in origins if one != ours]:
            self._foreign.update(foreign)
            log.warning(
                "the session %s was computed with %s, and this ring has %s, so results may "
                "differ from a fresh run's by what those codecs lose",
                path.name,
                " and with ".join(foreign),
                ours,
            )

    def _identity(self) -> Identity:
        params = self._builder.params
        return Identity(model_hash(self._checkpoint), params.quant or "none", params.cache_type)

    def _checked(self, path: Path, file: BinaryIO, header: Header) -> Contents:
        theirs, ours, length = header.identity, self._identity(), len(header.tokens)
        is_outdated = theirs.model_hash != ours.model_hash
        earlier = () if header.images else _earlier_hashes(self._checkpoint)
        if is_outdated and theirs.model_hash not in earlier:
            raise RefusedError(
                path,
                f"is another model's: {header.model:.100} with the hash {theirs.model_hash:.12}, "
                f"where this is {self._name} with {ours.model_hash:.12}",
            )
        for flag, then, now in zip(("--quant", "--cache-type"), theirs[1:], ours[1:], strict=True):
            if then != now:
                raise RefusedError(path, f"was made with {flag} {then:.20}, and this has {now}")
        if length >= self._context:
            raise RefusedError(path, f"has {length} tokens, too many for -c {self._context}")
        if is_outdated:
            raise OutdatedError(path, header.tokens)
        contents = read_contents(path, file, length, self._checkpoint.config.layers)
        if 0 < contents.committed <= self._cache_manager.config.forgets_after:
            raise RefusedError(path, "is damaged: it is committed where no sequence would be")
        return contents

    @contextmanager
    def _once_ready(self, transfer: StateTransfer) -> Iterator[None]:
        """Wait until the ranks are ready for the transfer, and end it afterwards."""
        try:
            self._request_queue.result(transfer.ready)
            yield
        finally:
            self._request_queue.inbox.put(lambda: self._cache_manager.transfers.end(transfer))

    def _fetch(self, transfer: StateTransfer, layer: int, file: BinaryIO) -> None:
        offset, size = 0, 1
        while offset < size:
            piece = self._ask(transfer, Tag.DUMP, Dump(transfer.sequence, layer, offset))
            if piece.problem or not piece.data:
                problem = piece.problem or "its rank sent none"
                raise RingError(f"layer {layer} cannot be saved: {problem}")
            if not offset:
                file.write(_SIZE.pack(size := piece.size))
            offset += file.write(piece.data)

    def _send(
        self, transfer: StateTransfer, layer: int, path: Path, file: BinaryIO, at: int, size: int
    ) -> None:
        file.seek(at)
        for offset in range(0, size, PIECE_BYTES):
            count = min(PIECE_BYTES, size - offset)
            if len(data := file.read(count)) < count:
                raise RefusedError(path, "was cut short while it was being read")
            piece = Restore(transfer.sequence, layer, size, data)
            if problem := self._ask(transfer, Tag.RESTORE, piece).problem:
                raise RefusedError(path, f"cannot be used: {problem}")

    def _ask(self, transfer: StateTransfer, tag: Tag, question: Dump | Restore) -> Outcome:
        """Put a question to the rank that has the layer, and wait for its answer."""

        def put() -> Future[Outcome]:
            transfer.check()
            ring = self._builder.active_ring
            assert ring
            parts = enumerate(ring.plan.assignments)
            rank = next(rank for rank, part in parts if question.layer in part.layers)
            return self._builder.put(rank, tag, question)  # a leader answers for its group

        try:
            answer: Outcome = self._request_queue.result(self._with_a_ring(put))
        except RingFailure:
            raise StateLostError from None
        return answer


def _earlier_hashes(checkpoint: Checkpoint) -> Iterator[str]:
    """The other hashes that release 0.1.0 may have given to these same files.

    A hash covers the configuration. That release missed the sliding window that some GGUFs leave
    out, and took only one of the two factors of YaRN's attention scale.
    """
    config = checkpoint.config
    readings = zip(*map(_earlier_readings, config.blocks), strict=True)
    for blocks in set(readings) - {config.blocks}:
        earlier = copy.copy(checkpoint)
        earlier.config, earlier.known_hash = replace(config, blocks=blocks), None
        yield model_hash(earlier)


def _earlier_readings(block: BlockConfig) -> list[BlockConfig]:
    """The block with no window, with YaRN's usual factor alone, and with the stated one alone."""
    mixer: Any = block.mixer
    mixers = [replace(mixer, window=0) if getattr(mixer, "window", 0) else mixer, mixer, mixer]
    if (rope := getattr(mixer, "rope", None)) and rope.scaling == "yarn":
        usual = yarn_attention_factor(rope.factor)
        factors = usual, round(rope.attention_factor / usual, 12)
        mixers[1:] = [replace(mixer, rope=replace(rope, attention_factor=one)) for one in factors]
    return [replace(block, mixer=one) for one in mixers]
