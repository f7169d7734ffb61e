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
from typing import Any, BinaryIO, TypeVar

from pipeline.cluster.failures import RingFailure
from pipeline.cluster.protocol import Dump, Outcome, Restore, Tag
from pipeline.cluster.rank.admin import alias_of
from pipeline.cluster.rank.state_rpc import PIECE_BYTES, answer_piece
from pipeline.engine.kv_cache.limits import too_large
from pipeline.engine.kv_cache.sequences import CacheSalt, History
from pipeline.engine.kv_cache.transfers import ChangedError, StateTransfer
from pipeline.engine.lifecycle.builder import RingBuilder
from pipeline.engine.request_queue import RequestQueue
from pipeline.errors import RingError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import model_hash
from pipeline.params import ContextParams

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
from .provenance import Provenance

log = logging.getLogger(__name__)
Result = TypeVar("Result")

TRIES = 3  # on rings that change meanwhile


class SessionManager:
    """`with_a_ring` does a job on the computing thread, to which `origin` belongs."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        builder: RingBuilder,
        request_queue: RequestQueue,
        with_a_ring: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._params, self._checkpoint, self._builder = params, checkpoint, builder
        self._request_queue, self._with_a_ring = request_queue, with_a_ring
        self._cache_manager = request_queue.scheduler.cache_manager
        self._context = params.context or checkpoint.config.context
        self._name = "".join(filter(str.isprintable, alias_of(checkpoint.name)))
        self.origin = Provenance()
        self._foreign: set[str] = set()  # origins of restored state, which any later may build on

    def save(self, history: History, path: Path, messages: Messages) -> int:
        """Returns the number of tokens. Raises ChangedError if the ranks do not hold them."""
        identity = self._identity()

        def begin() -> StateTransfer:
            transfer = self._cache_manager.transfers.begin_saving(history)
            header.tokens.extend(history.cached)
            header.origins.extend(sorted({str(self.origin), *self._foreign}))
            return transfer

        header = Header(self._name, identity, [], messages, [])
        with self._moving(begin) as transfer:
            header = header._replace(rope_excess=history.salt.rope_excess)
            with writing(path, header) as file:
                for layer in range(self._checkpoint.config.layers):
                    self._fetch(transfer, layer, file)
        return len(header.tokens)

    def restore(self, path: Path, solo: bool) -> tuple[History, Header]:
        """As a conversation that waits for its next turn."""
        return self._load(path, solo, lambda: self._cache_manager.transfers.adopt)

    def share(self, path: Path, solo: bool) -> tuple[int, Header]:
        """As a kept prefix. Returns how many of its tokens a prompt can now reuse."""
        return self._load(path, solo, lambda: self._cache_manager.transfers.share)

    def _load(
        self,
        path: Path,
        solo: bool,
        finisher: Callable[[], Callable[[StateTransfer, list[int], CacheSalt], Result]],
    ) -> tuple[Result, Header]:
        def begin() -> StateTransfer:
            budget = self._cache_manager.cache.budget
            runner = budget.loaded(length, contents.committed, contents.rows)
            if not budget.allows(runner):
                raise RefusedError(path, f"is too large: {too_large(length, budget, runner)}")
            return self._cache_manager.transfers.begin_loading(runner, contents.committed)

        def finish(transfer: StateTransfer) -> Result:
            transfer.check()
            if foreign := [one for one in header.origins if one != str(self.origin)]:
                self._foreign.update(foreign)
                log.warning(
                    "the session %s was computed with %s, and this ring has %s, so results may "
                    "differ from a fresh run's by what those codecs lose",
                    *(path.name, " and with ".join(foreign), self.origin),
                )
            return finisher()(
                transfer, header.tokens, self._cache_manager.salt(solo, header.rope_excess)
            )

        with reading(path) as (file, header):
            length, contents = len(header.tokens), self._checked(path, file, header)
            for left in reversed(range(TRIES)):
                try:
                    with self._moving(begin) as transfer:
                        for layer, place in enumerate(contents.places):
                            self._send(transfer, layer, path, file, *place)
                        return self._with_a_ring(partial(finish, transfer)), header
                except ChangedError:
                    if left:
                        log.info("the ring has changed, so %s is restored again", path.name)
        raise RingError(f"the ring changed {TRIES} times while {path.name} was being restored")

    def _identity(self) -> Identity:
        params = self._params
        return Identity(model_hash(self._checkpoint), params.quant or "none", params.cache_type)

    def _checked(self, path: Path, file: BinaryIO, header: Header) -> Contents:
        theirs, ours, length = header.identity, self._identity(), len(header.tokens)
        if theirs.model_hash != ours.model_hash:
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
        contents = read_contents(path, file, length, self._checkpoint.config.layers)
        if 0 < contents.committed <= self._cache_manager.forgets_after:
            raise RefusedError(path, "is damaged: it is committed where no sequence would be")
        return contents

    @contextmanager
    def _moving(self, begin: Callable[[], StateTransfer]) -> Iterator[StateTransfer]:
        transfer = self._with_a_ring(begin)
        try:
            self._request_queue.result(transfer.ready)
            yield transfer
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
        """The answer of the rank that has the layer."""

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
            raise ChangedError from None
        return answer
