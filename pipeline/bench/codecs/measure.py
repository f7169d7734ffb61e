"""Runs the sweep of codecs: each window goes round the ring once for each codec, f32 first."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pipeline.bench.output import Progress
from pipeline.bench.params import CodecsParams
from pipeline.bench.ring_runs import open_ring
from pipeline.cluster.protocol import RankReport
from pipeline.comm.codecs import datatypes
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.engine.api.perplexity import as_scored, window_size
from pipeline.engine.api.ring import engine_of
from pipeline.engine.core import Engine
from pipeline.engine.request import Pin
from pipeline.errors import InputError, PipelineError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.embedding_and_lm_head import output_in_layers
from pipeline.model.tokenizer import load_tokenizer
from pipeline.params import CommParams, ContextParams
from pipeline.placement import place_layers

from .cuts import layer_split, placements
from .report import CodecsReport, Row, codec_label, cuts_text
from .scoring import Reference, Scores, prefill, score_window
from .tally import Tally
from .windows import Text, Windows

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 16
_USUAL_PERCENTAGES = (10, 25, 50)


@dataclass(frozen=True)
class Candidate:
    """One codec to measure."""

    comm: CommParams
    sparse_percentage: float | None  # None where it plays no part
    coded_links: int  # those that count, from link 0 on; the link back only if it is not f32

    def __str__(self) -> str:
        return codec_label(self.comm.datatype, self.sparse_percentage)


def candidates(ring: ContextParams, options: CodecsParams) -> list[Candidate]:
    """f32 and then each other codec, once. Refuses options that do not fit the ring."""
    if ring.ranks < 2:
        raise InputError(
            "a ring of one rank has no link for a codec to work on. "
            "Give --local 2 or more, or --peers."
        )
    if ring.rank:
        raise InputError(f"the bench is rank 0; start rank {ring.rank} with pipeline-run")
    if options.link and not ring.local:
        raise InputError("--link needs --local with 2 ranks or more.")
    if options.cuts and ring.layer_split:
        raise InputError("--cuts and --layer-split conflict: both place the layers")
    usual = (CommParams().sparse_percentage,) if options.comm_datatype else _USUAL_PERCENTAGES
    found = []
    for datatype in dict.fromkeys([EXACT, *(options.comm_datatype or datatypes.names())]):
        comm = replace(ring, comm=replace(ring.comm, datatype=datatype)).comm
        returns_exact = datatypes.per_link(datatype, ring.ranks)[-1] == EXACT
        links = ring.ranks - 1 if returns_exact else ring.ranks
        if not datatypes.is_sparse(datatype):
            found.append(Candidate(comm, None, links))
            continue
        for kept in dict.fromkeys(options.comm_sparse_percentage or usual):
            found.append(Candidate(replace(comm, sparse_percentage=kept), float(kept), links))
    return found


def measure_codecs(
    params: ContextParams, options: CodecsParams, text: Text, progress: Progress
) -> Iterator[CodecsReport]:
    """Yields one report, even if it is interrupted after its first pass."""
    sweep = _CodecSweep(params, options, text)
    try:
        sweep.run(progress)
    except BaseException:
        if sweep.rows():
            log.warning("the sweep did not finish; these rows cover the windows that it did")
        raise
    finally:
        if rows := sweep.rows():
            yield CodecsReport(rows)


class _Pass(NamedTuple):
    """One window under one codec, with the ranks' counters on either side of it."""

    scores: Scores
    before: list[RankReport]
    after: list[RankReport]


@dataclass
class _Entry:
    """A codec at one placement."""

    candidate: Candidate
    cuts: tuple[int, ...]
    tally: Tally
    error: str | None = None


class _CodecSweep:
    """Every codec at every placement. Making it checks all that can be before a rank starts."""

    def __init__(self, params: ContextParams, options: CodecsParams, text: Text) -> None:
        self._params, self._options = params, options
        self._candidates = candidates(params, options)
        checkpoint = open_checkpoint(params.model)
        self._config = config = checkpoint.config
        usual = place_layers(
            config.layers, params.ranks, params.layer_split, output_in_layers(config)
        )
        self._placements = [tuple(layers.start for layers in usual[1:])]
        if options.cuts:
            self._placements = placements(options.cuts, config.layers, params.ranks)
        size = window_size(params.context, config.context)
        self._windows = Windows(text, load_tokenizer(checkpoint), size, options.windows)
        self._entries: list[_Entry] = []
        self._ring = contextlib.ExitStack()
        self._engine: Engine | None = None
        self._rings = 0

    def run(self, progress: Progress) -> None:
        ranks, hidden = self._params.ranks, self._config.hidden
        first = as_scored([0] * self._windows.size, None)[1]
        with Reference(self._windows.size - first - 1, self._config.vocabulary) as reference:
            for cuts in self._placements:
                entries = [
                    _Entry(candidate, cuts, Tally(ranks, candidate.coded_links, hidden))
                    for candidate in self._candidates
                ]
                self._entries += entries
                try:
                    for index, window in enumerate(self._windows):
                        self._window(entries, index, window, reference, progress)
                finally:
                    self._close_ring()

    def rows(self) -> list[Row]:
        """What has been measured, even if `run` did not finish."""
        rows = [
            Row(
                datatype=entry.candidate.comm.datatype,
                sparse_percentage=entry.candidate.sparse_percentage,
                cuts=list(entry.cuts),
                window=self._windows.size,
                compress=entry.candidate.comm.compress,
                link=str(self._options.link) if self._options.link else None,
                model=self._params.model,
                text=self._options.file,
                error=entry.error,
                **({} if entry.error else entry.tally.figures()),
            )
            for entry in self._entries
        ]
        return [row for row in rows if row.windows or row.error]

    def _window(
        self,
        entries: list[_Entry],
        index: int,
        window: list[int],
        reference: Reference,
        progress: Progress,
    ) -> None:
        """A later window counts once all codecs have had it, so that the rows always compare."""
        tokens, first = as_scored(window, self._windows.bos)
        passes: list[tuple[_Entry, _Pass]] = []

        def count() -> None:
            for entry, (scores, before, after) in passes:
                entry.tally.add(scores, passes[0][1].scores, before, after)

        try:
            for position, entry in enumerate(entries):
                if not entry.error:
                    progress(*self._step(entry, index, position))
                    is_f32 = position == 0
                    if done := self._pass(entry, tokens, first, reference, is_f32, index == 0):
                        passes.append((entry, done))
        except BaseException:
            if index == 0:
                count()
            raise
        count()

    def _pass(
        self,
        entry: _Entry,
        tokens: list[int],
        first: int,
        reference: Reference,
        is_f32: bool,
        warm_up: bool,
    ) -> _Pass | None:
        """A codec that fails is left out, and if it ended the ring, the next gets a new one."""
        warm_up |= self._engine is None
        engine = self._engine or self._open_ring(entry.cuts)
        try:
            engine.set_comm(entry.candidate.comm)
            if warm_up:
                prefill(engine, tokens[: min(_WARM_UP_TOKENS, first)])
            before, pin = engine.reports(), Pin()
            scores = score_window(engine, pin, tokens, first, reference, record=is_f32)
            after = engine.reports()
            engine.unpin(pin)
        except PipelineError as error:
            if is_f32:
                raise
            entry.error = str(error)
            log.warning("%s failed, and the sweep goes on without it: %s", entry.candidate, error)
            if engine.ended.done():
                self._close_ring()
            return None
        return _Pass(scores, before, after)

    def _open_ring(self, cuts: tuple[int, ...]) -> Engine:
        self._rings += 1
        params = replace(_with_own_files(self._params, self._rings), draft="none")
        if self._options.cuts:
            params = replace(params, layer_split=layer_split(cuts, self._config.layers))
        self._engine = engine_of(self._ring.enter_context(open_ring(params, self._options.link)))
        return self._engine

    def _close_ring(self) -> None:
        self._engine = None
        self._ring.close()

    def _step(self, entry: _Entry, index: int, position: int) -> tuple[str, int, int]:
        """The next pass, the passes done, and an estimate of all of them."""
        windows, certain = self._windows.expected()
        windows = max(windows, index + 1)
        codecs, count = len(self._candidates), len(self._placements)
        done = (self._placements.index(entry.cuts) * windows + index) * codecs + position
        where = f"window {index + 1} of {'' if certain else 'about '}{windows}"
        if count > 1:
            where = f"cuts {cuts_text(entry.cuts)}, {where}"
        return f"{where}: {entry.candidate}", done, count * windows * codecs


def _with_own_files(params: ContextParams, ring: int) -> ContextParams:
    """A later ring must not replace the first one's trace, or meet its dump."""
    if params.trace and ring > 1:
        path = Path(params.trace)
        params = replace(params, trace=str(path.with_stem(f"{path.stem}-{ring}")))
    if params.dump_folder and ring > 1:
        params = replace(params, dump_folder=str(Path(params.dump_folder, f"ring_{ring}")))
    return params
