"""Saving a conversation's state and restoring it, on the caller's thread while the ring serves.

The file is the head's. Dumps go between it and the ranks a piece at a time, by layer number, so
the split does not matter and the head never holds more than a piece of another rank's state.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.cluster.failures import RingFailure
from pipeline.cluster.protocol import Dump, Outcome, Restore, Tag
from pipeline.cluster.rank.admin import alias_of
from pipeline.cluster.rank.state_rpc import PIECE_BYTES, answer_piece
from pipeline.engine.kv_cache.budget import forked, too_large
from pipeline.engine.kv_cache.manager import CacheManager
from pipeline.engine.kv_cache.prefix_cache import Prefix, StateLostError, StateTransfer
from pipeline.engine.lifecycle.builder import RingBuilder
from pipeline.engine.request import Pin
from pipeline.errors import RingError
from pipeline.model.manifest import model_hash

from .file_format import (
    Contents,
    Header,
    Identity,
    Messages,
    RefusedError,
    read_contents,
    reading,
    size_field,
    writing,
)
from .identity import earlier_hashes

log = logging.getLogger(__name__)

TRIES = 3  # on rings that change meanwhile


class OutdatedError(RefusedError):
    """A session of this model whose state is of no use. Its `tokens` can be computed again."""

    def __init__(self, path: Path, tokens: list[int]) -> None:
        super().__init__(path, "was saved before this model's configuration was corrected")
        self.tokens = tokens


class SessionManager:
    """Moves state between session files and pinned prefixes. Any thread may call it.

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
            tokens = manager.cache.tokens_of(end)
            header = Header(self._name, identity, origins, messages, tokens, end.salt.rope_excess)
            return manager.transfers.begin_saving(end), header

        transfer, header = self._with_a_ring(begin)
        with self._once_ready(transfer), writing(path, header) as file:
            for layer in range(self._checkpoint.config.layers):
                self._fetch(transfer, layer, file)
        return len(header.tokens)

    def restore(self, path: Path, solo: bool) -> tuple[Pin, list[int]]:
        """Load a file's state as the end of a new conversation. Returns its pin and its tokens."""
        pin, manager = Pin(), self._cache_manager

        def begin() -> StateTransfer:
            budget = manager.cache.budget
            reservation = budget.prefix(forked([], 0, length), contents.committed, 1, contents.rows)
            if not budget.allows(reservation):
                raise RefusedError(path, f"is too large: {too_large(length, budget, reservation)}")
            return manager.transfers.begin_loading(reservation)

        def finish(transfer: StateTransfer) -> None:
            sequence = manager.transfers.fork(transfer, length)
            salt = manager.salt(solo, header.rope_excess)
            prefix = Prefix(sequence, salt, contents.committed, length, transfer.reservation, pin)
            manager.cache.insert(header.tokens, prefix)
            self._note_origins(path, header.origins)

        with reading(path) as (file, header):
            length, contents = len(header.tokens), self._checked(path, file, header)
            for left in reversed(range(TRIES)):
                try:
                    with self._once_ready(transfer := self._with_a_ring(begin)):
                        for layer, place in enumerate(contents.places):
                            self._send(transfer, layer, path, file, *place)
                        self._with_a_ring(partial(finish, transfer))
                        return pin, header.tokens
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
        if is_outdated and theirs.model_hash not in earlier_hashes(self._checkpoint):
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
                file.write(size_field(size := piece.size))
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
            if rank := next(rank for rank, part in parts if question.layer in part.layers):
                return self._builder.put(rank, tag, question)
            answer: Future[Outcome] = Future()
            answer.set_result(answer_piece(question, ring.runner.shard))
            return answer

        try:
            answer: Outcome = self._request_queue.result(self._with_a_ring(put))
        except RingFailure:
            raise StateLostError from None
        return answer
