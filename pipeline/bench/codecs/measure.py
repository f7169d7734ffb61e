"""Runs the sweep of codecs: each window goes round the ring once for each codec, f32 first."""

import contextlib
import io
import logging
import math
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.bench.output import Progress
from pipeline.bench.params import CodecsParams
from pipeline.bench.ring_runs import open_ring
from pipeline.cluster.protocol import RankReport
from pipeline.comm.codecs import datatypes
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.engine.api.perplexity import as_scored, window_size
from pipeline.engine.core import EngineCore
from pipeline.engine.output.sampling import logprob
from pipeline.engine.output.tasks import Task
from pipeline.engine.request import Pin, Request
from pipeline.errors import InputError, PipelineError
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.embedding_and_lm_head import output_in_layers
from pipeline.model.tokenizer import load_tokenizer
from pipeline.params import CommParams, ContextParams
from pipeline.placement import illegal_cut, place_layers

from .report import CodecsReport, Row, codec_label, cuts_text
from .windows import Text, Windows

log = logging.getLogger(__name__)

MAX_REFERENCE_BYTES_IN_MEMORY = 128 << 20
_BLOCKS_IN_A_WINDOW = 8
MAX_PLACEMENTS = 1000
_WARM_UP_TOKENS = 16
_USUAL_PERCENTAGES = (10, 25, 50)


class Reference(contextlib.AbstractContextManager["Reference"]):
    """The logits of one window under f32. They wait in a file if they are too many for memory."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        fits = 4 * rows * vocabulary <= MAX_REFERENCE_BYTES_IN_MEMORY
        self._store = io.BytesIO() if fits else tempfile.TemporaryFile()  # noqa: SIM115
        self._log_sums = [0.0] * rows
        self._row = np.empty(vocabulary, np.float32)

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def record(self, index: int, logits: Floats) -> None:
        self._store.seek(index * self._row.nbytes)
        self._store.write(np.ascontiguousarray(logits, np.float32).data)
        self._log_sums[index] = _log_sum_exp(logits)

    def compare(self, index: int, logits: Floats) -> tuple[float, bool]:
        """KL(reference || logits) in nats, and whether both put the same token first."""
        exact, log_sum = self._row, self._log_sums[index]
        self._store.seek(index * exact.nbytes)
        self._store.readinto(exact.data)
        # The log-sums nearly cancel, so they are float64. The weights only scale differences.
        weights = np.exp(exact - exact.max())
        shift = (weights * (exact - logits)).sum(dtype=np.float64) / weights.sum(dtype=np.float64)
        kl = float(shift) + (_log_sum_exp(logits) - log_sum)
        return max(kl, 0.0), bool(exact.argmax() == logits.argmax())


def _log_sum_exp(logits: Floats) -> float:
    top = float(logits.max())
    shifted = np.subtract(logits, top, dtype=np.float64)
    return top + math.log(np.exp(shifted, out=shifted).sum())


@dataclass
class Scores:
    """One window under one codec. The lists have an entry for each scored token."""

    timed_tokens: int
    timed_s: float
    before: list[RankReport]  # the ranks' counters, on either side of the window
    after: list[RankReport] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # negative logprobs
    kl: list[float] = field(default_factory=list)
    top1: list[bool] = field(default_factory=list)


def _prefill(core: EngineCore, tokens: list[int], pin: Pin | None = None) -> Floats:
    """The logits after a prompt."""
    task = _Prefilling(Request(tokens, len(tokens) - 1, pin))
    core.submit(task)
    return task.outcome.result()


def _score_window(
    core: EngineCore, tokens: list[int], first: int, reference: Reference, record: bool
) -> Scores:
    """Scores the predictions from position `first` on. With `record`, they become the reference.

    Up to there it is an ordinary prompt, with one row of logits, so only that part is timed. The
    rest sends every row back to the head, and through the output matrix and `Reference`.
    """
    before, pin = core.reports(), Pin()
    began = time.perf_counter()
    logits = _prefill(core, tokens[: first + 1], pin)
    scores = Scores(first + 1, time.perf_counter() - began, before)
    request = Request(tokens[:-1], first + 1, pin)
    task = _Comparing(request, tokens[first + 1 :], reference, record, scores)
    task.take(logits)
    core.submit(task)
    task.outcome.result()
    scores.after = core.reports()
    core.unpin(pin)
    return scores


class _Prefilling(Task[Floats]):
    """A request whose result is the logits after its prompt."""

    def take(self, logits: Floats) -> None:
        self.outcome.set_result(logits.copy())


class _Comparing(Task[None]):
    """A request that scores each row of logits against the reference, or records it as that."""

    def __init__(
        self, request: Request, targets: list[int], reference: Reference, record: bool, into: Scores
    ) -> None:
        super().__init__(request)
        self._targets, self._reference = targets, reference
        self._record, self._scores = record, into

    def take(self, logits: Floats) -> None:
        scores, index = self._scores, len(self._scores.losses)
        kl, top1 = 0.0, True
        if self._record:
            self._reference.record(index, logits)
        else:
            kl, top1 = self._reference.compare(index, logits)
        scores.losses.append(-logprob(logits, self._targets[index]))
        scores.kl.append(kl)
        scores.top1.append(top1)
        if index + 1 == len(self._targets):
            self.outcome.set_result(None)


class GroupedMean:
    """The sum of all totals over the sum of all sizes. Only the groups count as independent."""

    def __init__(self) -> None:
        self.groups = 0
        self.total = self.size = 0.0
        self._total_total = self._total_size = self._size_size = 0.0  # sums of products

    def add(self, total: float, size: float) -> None:
        self.groups += 1
        self.total += total
        self.size += size
        self._total_total += total * total
        self._total_size += total * size
        self._size_size += size * size

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def standard_error(self) -> float | None:
        if self.groups < 2:
            return None
        mean = self.mean
        squares = self._total_total - 2 * mean * self._total_size + mean * mean * self._size_size
        return math.sqrt(max(squares, 0) * self.groups / (self.groups - 1)) / self.size


class TokenMean(GroupedMean):
    """A mean over scored tokens, which are alike within a window.

    Windows are the right groups, but a few of them give an error that is often far too small, and
    one gives none. So the error is never less than that from blocks of neighbouring tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blocks = GroupedMean()

    def add_window(self, values: Sequence[float]) -> None:
        self.add(math.fsum(values), len(values))
        blocks = min(_BLOCKS_IN_A_WINDOW, len(values))
        for start, end in pairwise(len(values) * i // blocks for i in range(blocks + 1)):
            self._blocks.add(math.fsum(values[start:end]), end - start)

    @property
    def standard_error(self) -> float | None:
        errors = (super().standard_error, self._blocks.standard_error)
        return max((error for error in errors if error is not None), default=None)


@dataclass
class _Link:
    bytes: int = 0
    values: int = 0
    encode_s: float = 0
    decode_s: float = 0
    datatypes: set[str] = field(default_factory=set)


class Candidate(NamedTuple):
    """One codec to measure."""

    comm: CommParams
    sparse_percentage: float | None  # None where it plays no part
    coded_links: int  # those that count, from link 0 on; the link back only if it is not f32

    def __str__(self) -> str:
        return codec_label(self.comm.datatype, self.sparse_percentage)


class Tally:
    """One codec's sums at one placement, over the windows so far. Link i leaves rank i."""

    def __init__(self, candidate: Candidate, cuts: tuple[int, ...], hidden: int) -> None:
        self.candidate, self.cuts = candidate, cuts
        self.error: str | None = None
        self._links = [_Link() for _ in range(len(cuts) + 1)]
        self._coded, self._hidden = self._links[: candidate.coded_links], hidden
        self._loss, self._extra_loss = TokenMean(), TokenMean()
        self._kl, self._top1 = TokenMean(), TokenMean()
        self._speed = GroupedMean()

    def add(self, scores: Scores, exact: Scores) -> None:
        self._loss.add_window(scores.losses)
        pairs = zip(scores.losses, exact.losses, strict=True)
        self._extra_loss.add_window([ours - theirs for ours, theirs in pairs])
        self._kl.add_window(scores.kl)
        self._top1.add_window(scores.top1)
        self._speed.add(scores.timed_tokens, scores.timed_s)
        for rank, (old, new) in enumerate(zip(scores.before, scores.after, strict=True)):
            link = self._links[rank]
            link.bytes += new.activation_bytes_sent - old.activation_bytes_sent
            link.values += new.activation_values_sent - old.activation_values_sent
            link.encode_s += new.encode_s - old.encode_s
            link.datatypes.add(new.prefill_datatype)
            self._links[rank - 1].decode_s += new.decode_s - old.decode_s

    def figures(self) -> dict[str, Any]:
        """The measured fields of a `Row`; none before the first window, or after an error."""
        if self.error or not self._loss.groups:
            return {}
        payload = sum(link.bytes for link in self._coded)
        values = sum(link.values for link in self._coded)
        encode_s = sum(link.encode_s for link in self._coded)
        decode_s = sum(link.decode_s for link in self._coded)
        return {
            "bits_per_value": 8 * payload / values,
            **_exponential("perplexity", self._loss),
            **_exponential("perplexity_ratio", self._extra_loss),
            **_estimate("kl", self._kl.mean, self._kl.standard_error),
            **_estimate("top1", self._top1.mean, self._top1.standard_error),
            "encode_s": encode_s,
            "decode_s": decode_s,
            "encode_us_per_row": 1e6 * encode_s * self._hidden / values,
            "decode_us_per_row": 1e6 * decode_s * self._hidden / values,
            **_estimate("tokens_per_s", self._speed.mean, self._speed.standard_error),
            "payload_bytes": payload,
            "link_bits_per_value": [8 * link.bytes / link.values for link in self._links],
            "link_datatypes": ["+".join(sorted(link.datatypes)) for link in self._links],
            "scored_tokens": int(self._loss.size),
            "windows": self._speed.groups,
        }


def _estimate(name: str, value: float, error: float | None) -> dict[str, float | None]:
    """JSON has no infinity, so a figure past a float's range is left out."""
    both = {name: value, f"{name}_standard_error": error}
    return {key: x if x is not None and math.isfinite(x) else None for key, x in both.items()}


def _exponential(name: str, logarithm: TokenMean) -> dict[str, float | None]:
    try:
        value = math.exp(logarithm.mean)
    except OverflowError:
        value = math.inf
    error = logarithm.standard_error
    return _estimate(name, value, None if error is None else value * error)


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


def placements(
    entries: Sequence[str], layers: int, ranks: int, illegal: Collection[int] = ()
) -> list[tuple[int, ...]]:
    """The cuts of each placement. A range yields only legal ones that leave every rank a layer."""
    found: dict[tuple[int, ...], None] = {}
    for entry in entries:
        choices = [_choices(part, layers) for part in entry.split("/")]
        if len(choices) != ranks - 1:
            example = "/".join(str(layers * rank // ranks) for rank in range(1, ranks))
            raise InputError(
                f"--cuts: a ring of {ranks} ranks has {ranks - 1} cut{'s' * (ranks > 2)}, "
                f"as in {example}, and {entry} gives {len(choices)}"
            )
        if len(found) + math.prod(map(len, choices)) > MAX_PLACEMENTS:
            raise InputError(f"--cuts: that is more than {MAX_PLACEMENTS} combinations")
        rising = [cuts for cuts in product(*choices) if all(a < b for a, b in pairwise(cuts))]
        if not rising:
            raise InputError(f"--cuts: in {entry}, the numbers must rise")
        if not (legal := [cuts for cuts in rising if not set(cuts) & set(illegal)]):
            raise InputError(f"--cuts: {illegal_cut(layers, illegal, *rising[0])}")
        found |= dict.fromkeys(legal)
    return list(found)


def _choices(part: str, layers: int) -> range:
    if part == "all":
        return range(1, layers)
    span, _, step = part.partition(":")
    first, _, last = span.partition("-")
    if not 0 < int(first) < layers or not 0 < int(last or first) < layers:
        raise InputError(
            f"--cuts: the model has {layers} layers, so a cut is from 1 to {layers - 1}, not {part}"
        )
    return range(int(first), int(last or first) + 1, int(step or 1))


def measure_codecs(
    params: ContextParams, options: CodecsParams, text: Text, progress: Progress
) -> Iterator[CodecsReport]:
    """Yields one report, even if it is interrupted after its first pass."""
    sweep = _CodecSweep(params, options, text, progress)
    try:
        sweep.run()
    except BaseException:
        if sweep.rows():
            log.warning("the sweep did not finish; these rows cover the windows that it did")
        raise
    finally:
        if rows := sweep.rows():
            yield CodecsReport(rows)


class _CodecSweep:
    """Every codec at every placement. Making it checks all that can be before a rank starts."""

    def __init__(
        self, params: ContextParams, options: CodecsParams, text: Text, progress: Progress
    ) -> None:
        self._params, self._options, self._progress = params, options, progress
        self._candidates = candidates(params, options)
        checkpoint = open_checkpoint(params.model)
        self._config = config = checkpoint.config
        output, illegal = output_in_layers(config), config.illegal_cuts
        usual = place_layers(config.layers, params.ranks, params.layer_split, output, 0, illegal)
        self._placements = [tuple(layers.start for layers in usual[1:])]
        if options.cuts:
            self._placements = placements(options.cuts, config.layers, params.ranks, illegal)
        size = window_size(params.context, config.context)
        self._windows = Windows(text, load_tokenizer(checkpoint), size, options.windows)
        self._reference = Reference(size - as_scored([0] * size, None)[1] - 1, config.vocabulary)
        self._tallies: list[Tally] = []
        self._ring = contextlib.ExitStack()
        self._core: EngineCore | None = None
        self._rings = 0

    def run(self) -> None:
        with self._reference:
            for cuts in self._placements:
                tallies = [Tally(codec, cuts, self._config.width) for codec in self._candidates]
                self._tallies += tallies
                try:
                    for index, window in enumerate(self._windows):
                        self._window(tallies, index, window)
                finally:
                    self._close_ring()

    def rows(self) -> list[Row]:
        """What has been measured, even if `run` did not finish."""
        rows = [
            Row(
                datatype=tally.candidate.comm.datatype,
                sparse_percentage=tally.candidate.sparse_percentage,
                cuts=list(tally.cuts),
                window=self._windows.size,
                compress=tally.candidate.comm.compress,
                link=str(self._options.link) if self._options.link else None,
                model=self._params.model,
                text=self._options.file,
                error=tally.error,
                **tally.figures(),
            )
            for tally in self._tallies
        ]
        return [row for row in rows if row.windows or row.error]

    def _window(self, tallies: list[Tally], index: int, window: list[int]) -> None:
        """A later window counts once all codecs have had it, so that the rows always compare."""
        passes: dict[Tally, Scores] = {}
        try:
            for position, tally in enumerate(tallies):
                if not tally.error:
                    self._progress(*self._step(tally, index, position))
                    if scores := self._pass(tally, window, position == 0, index == 0):
                        passes[tally] = scores
        except BaseException:
            if index:
                passes.clear()
            raise
        finally:
            for tally, scores in passes.items():
                tally.add(scores, passes[tallies[0]])

    def _pass(self, tally: Tally, window: list[int], is_f32: bool, warm_up: bool) -> Scores | None:
        """A codec that fails is left out, and if it ended the ring, the next gets a new one."""
        tokens, first = as_scored(window, self._windows.bos)
        warm_up |= self._core is None
        core = self._core or self._open_ring(tally.cuts)
        try:
            core.set_comm(tally.candidate.comm)
            if warm_up:
                _prefill(core, tokens[: min(_WARM_UP_TOKENS, first)])
            return _score_window(core, tokens, first, self._reference, record=is_f32)
        except PipelineError as error:
            if is_f32:
                raise
            tally.error = str(error)
            log.warning("%s failed, and the sweep goes on without it: %s", tally.candidate, error)
            if core.ended.done():
                self._close_ring()
            return None

    def _open_ring(self, cuts: tuple[int, ...]) -> EngineCore:
        self._rings += 1
        params, ring = replace(self._params, draft="none"), self._rings
        # A later ring must not replace the first one's trace, or meet its dump.
        if params.trace and ring > 1:
            path = Path(params.trace)
            params = replace(params, trace=str(path.with_stem(f"{path.stem}-{ring}")))
        if params.dump_folder and ring > 1:
            params = replace(params, dump_folder=str(Path(params.dump_folder, f"ring_{ring}")))
        if self._options.cuts:
            edges = 0, *cuts, self._config.layers
            params = replace(params, layer_split=tuple(b - a for a, b in pairwise(edges)))
        ring_at_link = open_ring(replace(params, link=self._options.link))
        self._core = self._ring.enter_context(ring_at_link).start()
        return self._core

    def _close_ring(self) -> None:
        self._core = None
        self._ring.close()

    def _step(self, tally: Tally, index: int, position: int) -> tuple[str, int, int]:
        """The next pass, the passes done, and an estimate of all of them."""
        windows, certain = self._windows.expected()
        windows = max(windows, index + 1)
        codecs, count = len(self._candidates), len(self._placements)
        done = (self._placements.index(tally.cuts) * windows + index) * codecs + position
        where = f"window {index + 1} of {'' if certain else 'about '}{windows}"
        if count > 1:
            where = f"cuts {cuts_text(tally.cuts)}, {where}"
        return f"{where}: {tally.candidate}", done, count * windows * codecs
