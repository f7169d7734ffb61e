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

from ...cluster.control import alias_of
from ...cluster.pieces import PIECE_BYTES, answer_piece
from ...cluster.protocol import Tag, text_field
from ...cluster.setback import Setback
from ...comm.wire import field
from ...errors import RingError
from ...model.checkpoint import Checkpoint
from ...model.manifest import model_hash
from ...params import ContextParams
from ..desk import Desk
from ..forming import Former
from ..history import Flavour, History
from .limits import too_large
from .moves import ChangedError, Move
from .origin import Origin
from .session_file import (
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

log = logging.getLogger(__name__)
Result = TypeVar("Result")

TRIES = 3  # on rings that change meanwhile


class Sessions:
    """`with_a_ring` does a job on the computing thread, to which `origin` belongs."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        former: Former,
        desk: Desk,
        with_a_ring: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._params, self._checkpoint, self._former = params, checkpoint, former
        self._desk, self._with_a_ring = desk, with_a_ring
        self._tenancy = desk.scheduler.tenancy
        self._context = params.context or checkpoint.config.context
        self._name = "".join(filter(str.isprintable, alias_of(checkpoint.name)))
        self.origin = Origin()
        self._foreign: set[str] = set()  # origins of restored state, which any later may build on

    def save(self, history: History, path: Path, messages: Messages) -> int:
        """Returns the number of tokens. Raises ChangedError if the ranks do not hold them."""
        identity = self._identity()

        def begin() -> Move:
            move = self._tenancy.moves.begin_saving(history)
            header.tokens.extend(history.cached)
            header.origins.extend(sorted({str(self.origin), *self._foreign}))
            return move

        header = Header(self._name, identity, [], messages, [])
        with self._moving(begin) as move:
            header = header._replace(rope_excess=history.flavour.rope_excess)
            with writing(path, header) as file:
                for layer in range(self._checkpoint.config.layers):
                    self._fetch(move, layer, file)
        return len(header.tokens)

    def restore(self, path: Path, solo: bool) -> tuple[History, Header]:
        """As a conversation that waits for its next turn."""
        return self._load(path, solo, lambda: self._tenancy.moves.adopt)

    def share(self, path: Path, solo: bool) -> tuple[int, Header]:
        """As a kept prefix. Returns how many of its tokens a prompt can now reuse."""
        return self._load(path, solo, lambda: self._tenancy.moves.share)

    def _load(
        self,
        path: Path,
        solo: bool,
        finisher: Callable[[], Callable[[Move, list[int], Flavour], Result]],
    ) -> tuple[Result, Header]:
        def begin() -> Move:
            budget = self._tenancy.store.budget
            holding = budget.loaded(length, contents.committed, contents.rows)
            if not budget.allows(holding):
                raise RefusedError(path, f"is too large: {too_large(length, budget, holding)}")
            return self._tenancy.moves.begin_loading(holding, contents.committed)

        def finish(move: Move) -> Result:
            move.check()
            if foreign := [one for one in header.origins if one != str(self.origin)]:
                self._foreign.update(foreign)
                log.warning(
                    "the session %s was computed with %s, and this ring has %s, so results may "
                    "differ from a fresh run's by what those codecs lose",
                    *(path.name, " and with ".join(foreign), self.origin),
                )
            return finisher()(move, header.tokens, self._tenancy.flavour(solo, header.rope_excess))

        with reading(path) as (file, header):
            length, contents = len(header.tokens), self._checked(path, file, header)
            for left in reversed(range(TRIES)):
                try:
                    with self._moving(begin) as move:
                        for layer, place in enumerate(contents.places):
                            self._send(move, layer, path, file, *place)
                        return self._with_a_ring(partial(finish, move)), header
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
        if 0 < contents.committed <= self._tenancy.forgets_after:
            raise RefusedError(path, "is damaged: it is committed where no sequence would be")
        return contents

    @contextmanager
    def _moving(self, begin: Callable[[], Move]) -> Iterator[Move]:
        move = self._with_a_ring(begin)
        try:
            self._desk.result(move.ready)
            yield move
        finally:
            self._desk.inbox.put(lambda: self._tenancy.moves.end(move))

    def _fetch(self, move: Move, layer: int, file: BinaryIO) -> None:
        offset, size = 0, 1
        while offset < size:
            answer = self._ask(move, Tag.DUMP, layer, {"offset": offset})
            if (problem := text_field(answer, "problem")) or not field(answer, "data", bytes):
                raise RingError(f"layer {layer} cannot be saved: {problem or 'its rank sent none'}")
            if not offset:
                file.write(size_field(size := field(answer, "size", int)))
            offset += file.write(answer["data"])

    def _send(self, move: Move, layer: int, path: Path, file: BinaryIO, at: int, size: int) -> None:
        file.seek(at)
        for offset in range(0, size, PIECE_BYTES):
            count = min(PIECE_BYTES, size - offset)
            if len(data := file.read(count)) < count:
                raise RefusedError(path, "was cut short while it was being read")
            answer = self._ask(move, Tag.RESTORE, layer, {"size": size, "data": data})
            if problem := text_field(answer, "problem"):
                raise RefusedError(path, f"cannot be used: {problem}")

    def _ask(self, move: Move, tag: Tag, layer: int, meta: dict[str, Any]) -> dict[str, Any]:
        """The answer of the rank that has the layer."""
        meta = {"sequence": move.sequence, "layer": layer, **meta}

        def put() -> Future[dict[str, Any]]:
            move.check()
            ring = self._former.formation
            assert ring
            parts = enumerate(ring.plan.assignments)
            if rank := next(rank for rank, part in parts if layer in part.layers):
                return self._former.put(rank, tag, meta)
            answer: Future[dict[str, Any]] = Future()
            answer.set_result(answer_piece(tag, meta, ring.holding.share))
            return answer

        try:
            answer: dict[str, Any] = self._desk.result(self._with_a_ring(put))
        except Setback:
            raise ChangedError from None
        return answer
