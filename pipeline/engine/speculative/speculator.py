"""The speculator, which gets draft tokens and makes runs of them as the policy allows.

A request's leading run starts with its last real token. Others follow it, each in a batch of its
own, while the head has nothing better to do.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, cast

from pipeline.batch import Batch, Span
from pipeline.engine.request import MAX_DRAFT_TOKENS, DraftCounts, DraftToken, Request
from pipeline.engine.scheduler import Scheduler, Work
from pipeline.kernels.interface import Floats
from pipeline.params import AUTO, DraftOptions
from pipeline.trace.recorder import Recorder

from .drafters import Drafter, LookupProposer, Proposer
from .layer_drafter import PROMPT_ROWS, Ends, LayerDrafter, LayerProposer
from .policy import Acceptance, Policy, Run, Timings

_PROBE_EVERY = 32  # tokens, at which a costly drafter that does not pay is tried again
_SURE = 0.8  # a looked-up token of this chance is not worth asking the draft layer for


class _LookedUp(DraftToken):
    """A token from the lookup that goes with a draft layer. Its record is kept apart."""


@dataclass
class _Stream:
    """A request that is being drafted for."""

    proposer: Proposer
    lookup: LookupProposer | None = None  # beside a draft layer, which costs more
    ready: bool = False  # it has read the prompt
    asked_at: int = 0  # the request's length at the last proposal
    stuck_at: int = 0  # and when the proposer last had none to give

    def catch_up(self, tokens: list[int]) -> bool:
        return (self.lookup or self.proposer).catch_up(tokens)


class _Asked(NamedTuple):
    """A batch whose rows the draft layer is to read."""

    spans: tuple[Span, ...]  # as the scheduler made them
    wider: tuple[Span, ...]
    readers: list[tuple[Request, LayerProposer] | None]  # by span


@dataclass
class _Trip:
    """The timing of one batch's way round the ring."""

    began: float
    due: float  # back at the head
    tokens: int
    is_timed: bool  # it only decodes, so its times say what a run costs
    is_leading: bool
    layers_s: float = 0.0


class Setting(NamedTuple):
    """What speculation needs to know of the ring at hand."""

    ranks: int
    laps: int
    shows_drafts: bool  # in a dump, or through a codec that may look beyond one row
    recorder: Recorder


class Progress(NamedTuple):
    """What the speculator did with an idle moment."""

    is_busy: bool  # it did something, so the head should ask again at once
    work: Work | None = None  # a run to send


_IDLE, _DRAFTED = Progress(False), Progress(True)


class Speculator:
    """Drafts for the running requests. It belongs to the head's compute thread."""

    def __init__(self, scheduler: Scheduler, sparsity: float, ends: Ends | None = None) -> None:
        self._ends = ends
        self._asked: dict[int, _Asked] = {}  # by the batch's id
        self.totals = DraftCounts()  # any thread may read them
        self._scheduler, self._sparsity = scheduler, sparsity
        self._drafter: Drafter | None = None
        self._options = DraftOptions()
        self._streams: dict[Request, _Stream] = {}
        self._acceptance, self._lookups = Acceptance(), Acceptance()
        self.fit(Setting(1, 1, False, Recorder()))

    def use(self, options: DraftOptions, load: Callable[[], Drafter] | None) -> None:
        """Close the present drafter, and forget what was learnt of it."""
        drafter, self._drafter, self._streams = self._drafter, None, {}
        if drafter:
            drafter.close()
        self._options, self._drafter = options, load() if load else None
        if isinstance(self._drafter, LayerDrafter):
            self._drafter.ends = self._ends
        self._acceptance, self._lookups = Acceptance(), Acceptance()
        self.fit(self._ring)

    def fit(self, ring: Setting) -> None:
        """Begin with a ring on which nothing has been timed."""
        self._ring, self._recorder = ring, ring.recorder
        is_held_back = ring.shows_drafts and self._options.draft == AUTO
        self._is_on = self._drafter is not None and not is_held_back
        self._timings = Timings(self._sparsity)
        self.policy = Policy(self._options, self._timings, ring.ranks)
        self._trips: dict[int, _Trip] = {}
        self.tally()

    def lead(self, request: Request) -> int:
        """How many draft tokens go with the request's last token."""
        streams = self._load() if self._is_on else 0
        if not streams or not (stream := self._stream(request)):
            return 0
        run, draft_tokens = Run(1, 1.0), request.draft_tokens
        while run.tokens <= self.policy.length:
            if len(draft_tokens) < run.tokens:
                may_cost = self._wants_draft(request, stream, run, streams)
                if not self._propose(request, stream, may_cost):
                    break
            chance = self._chance(draft_tokens[run.tokens - 1])
            if not self.policy.lengthens(run, chance, 0.0, streams):
                break
            run = run.plus(chance)
        return run.tokens - 1

    def follow(self) -> Progress:
        """Use an idle moment of the head to draft, or to make a run behind those in flight."""
        self._sweep()
        if not self._is_on:
            return _IDLE
        streams, running = self._load(), list(self._scheduler.running)
        if streams:
            running = [request for request in running if request.decoding]
        elif len(running) != 1:  # a lone request's proposer reads the prompt while the ring does
            return _IDLE
        for request in running:
            if stream := self._stream(request):
                if not stream.ready:
                    with self._drafting():
                        stream.ready = stream.catch_up(request.tokens)
                    return _DRAFTED
                if streams and (progress := self._follow(request, stream, streams)).is_busy:
                    return progress
        return _IDLE

    def judge(self, draft: DraftToken, token: int) -> None:
        """Learn whether a draft token was right. One that was never sent teaches as much."""
        self._record_of(draft).add(draft.confidence, draft.token == token)

    def ask_for_rows(self, batch: Batch) -> Batch:
        """The batch as it is to travel: with the rows wanted that a draft layer is to read."""
        self._asked.pop(batch.id, None)  # of an earlier epoch
        if not (self._is_on and isinstance(self._drafter, LayerDrafter)):
            return batch
        requests = {request.sequence: request for request in self._scheduler.running}
        wider, readers = list(batch.spans), list[tuple[Request, LayerProposer] | None]()
        for index, span in enumerate(batch.spans):
            request = requests[span.sequence]
            is_short = request.max_length - request.prompt_length < 3  # to have a use for drafts
            stream = None if is_short else self._stream(request)
            proposer = cast(LayerProposer | None, stream and stream.proposer)
            if proposer and proposer.wants_rows(request.tokens, request.reused):
                rows = span.start + span.tokens - (len(request.tokens) - PROMPT_ROWS)
                wider[index] = span._replace(wanted=max(min(rows, span.tokens), span.wanted))
                readers.append((request, proposer))
            else:
                readers.append(None)
        self._asked[batch.id] = _Asked(batch.spans, tuple(wider), readers)
        return batch._replace(spans=tuple(wider))

    def take_rows(self, batch: Batch, x: Floats) -> tuple[Batch, Floats]:
        """A batch is back. Returns it and its rows as if `ask_for_rows` had asked for no more."""
        asked = self._asked.pop(batch.id, None)
        if not asked or not batch.spans or batch.spans != asked.wider:  # a rank has skipped it
            return batch, x
        kept, end = list[int](), 0
        for span, wide, reader in zip(*asked, strict=True):
            end += wide.wanted
            kept += range(end - span.wanted, end)
            if reader and wide.wanted:
                rows = x[end - wide.wanted : end, : x.shape[1] - batch.logits]
                reader[1].take(reader[0].tokens, span.start + span.tokens - len(rows), rows)
        return batch._replace(spans=asked.spans), x[kept]

    def sending(self, batch: Batch, is_leading: bool) -> None:
        if self._is_on and batch.spans:
            now, timings, tokens = perf_counter(), self._timings, batch.tokens
            due = now + timings.trip.of(tokens) - timings.output.of(tokens)
            if not is_leading and self._trips:
                due = max(due, next(reversed(self._trips.values())).due + timings.gap(tokens))
            is_quiet = self._scheduler.undisturbed_streams > 0
            decodes = tokens - batch.drafted <= len(batch.spans) and is_quiet
            self._trips[batch.id] = _Trip(now, due, tokens, decodes, is_leading)

    def computed(self, batch: Batch, seconds: float) -> None:
        if trip := self._trips.get(batch.id):
            trip.layers_s += seconds

    def returned(self, batch: Batch, arrived: float, output_s: float | None) -> None:
        """A batch is back. `output_s` is None if it had become useless."""
        trip, timings = self._trips.pop(batch.id, None), self._timings
        if trip and trip.is_timed and output_s is not None:
            timings.layers.add(trip.layers_s, trip.tokens)
            timings.output.add(output_s, trip.tokens)
            timings.worker.add(batch.slowest_us * self._ring.laps / 1e6, trip.tokens)
            if trip.is_leading:
                timings.trip.add(arrived - trip.began + output_s, trip.tokens)
        self.tally()

    def tally(self) -> None:
        """Put the counts in the trace."""
        self._recorder.tally(self.totals.drafted, self.totals.accepted, self.totals.cancelled)

    def _follow(self, request: Request, stream: _Stream, streams: int) -> Progress:
        policy, timings, runs = self.policy, self._timings, self._scheduler.runs(request)
        if request.unsent > 0 or not 0 < len(runs) < policy.depth(streams):
            return _IDLE
        chances = [self._chance(draft) for draft in request.draft_tokens]
        out = -request.unsent
        reach, unsent = math.prod(chances[:out]), chances[out:]
        unknown = self._acceptance.usual if self._is_costly and not stream.lookup else 1.0
        first = unsent[0] if unsent else unknown
        if not policy.follows(reach * first, streams):
            return _IDLE
        run = Run(1, reach * first)
        for chance in unsent[1 : policy.length]:
            if not policy.lengthens(run, chance, 0.0, streams):
                break
            run = run.plus(chance)

        # The oldest run decides on its own drafts, and on the token after them.
        oldest, span = runs[0]
        judged = span.start + span.tokens - len(request.tokens) + 1
        rejection = 1 - math.prod((chances or [first])[:judged])
        trip = self._trips.get(oldest)
        due_s = abs(trip.due - perf_counter()) if trip else math.inf  # if late, as late again

        def may_spend(seconds: float) -> bool:
            return not policy.waits(seconds, due_s, rejection, run.reach)

        if not unsent or run.tokens == len(unsent) < policy.length:
            may_cost = not unsent or self._wants_draft(request, stream, run, streams)
            if stream.lookup:  # which may have been the only reason to come this far
                may_cost &= policy.follows(reach * self._acceptance.usual, streams)
            if self._propose(request, stream, may_cost and may_spend(timings.propose.first)):
                return _DRAFTED
        if unsent and may_spend(timings.layers.of(run.tokens)):
            work = self._scheduler.next_run(request, run.tokens)
            return Progress(work is not None, work)
        return _IDLE

    def _wants_draft(self, request: Request, stream: _Stream, run: Run, streams: int) -> bool:
        if not self._is_costly or len(request.tokens) >= stream.asked_at + _PROBE_EVERY:
            return True
        proposing_s = self._timings.propose.first
        return self.policy.lengthens(run, self._acceptance.usual, proposing_s, streams)

    def _propose(self, request: Request, stream: _Stream, may_cost: bool) -> bool:
        """Give the request one more draft token, if there is one whose logits could be of use.

        Unless it `may_cost` the proposer's time, only a draft layer's lookup is asked.
        """
        tokens, draft_tokens = request.tokens, request.draft_tokens
        most = min(MAX_DRAFT_TOKENS, request.max_length - len(tokens) - 1)
        if len(draft_tokens) >= most or stream.stuck_at == len(tokens):
            return False
        standing, draft = [one.token for one in draft_tokens], cast(DraftToken | None, None)
        if stream.lookup and stream.lookup.catch_up(tokens):
            found = stream.lookup.propose(tokens, standing)
            draft = found and _LookedUp(*found)
        if may_cost and not (draft and self._chance(draft) >= _SURE):
            with self._drafting():
                stream.ready = stream.proposer.catch_up(tokens)
                if not stream.ready:
                    return False
                began, stream.asked_at = perf_counter(), len(tokens)
                if own := stream.proposer.propose(tokens, standing):
                    self._timings.propose.add(perf_counter() - began)
            draft = max(filter(None, (own, draft)), key=self._chance, default=None)
        elif not draft:
            return False
        if not draft or draft.token in request.end_tokens:
            stream.stuck_at = len(tokens)
            return False
        draft_tokens.append(draft)
        return True

    def _stream(self, request: Request) -> _Stream | None:
        if request not in self._streams and self._drafter and request.sampling:
            self._sweep()
            lookup = LookupProposer() if isinstance(self._drafter, LayerDrafter) else None
            self._streams[request] = _Stream(self._drafter.begin(request.sampling), lookup)
            request.drafts.total = self.totals
        return self._streams.get(request)

    def _sweep(self) -> None:
        for request in self._streams.keys() - self._scheduler.running:
            self._streams.pop(request).proposer.close()

    def _drafting(self) -> AbstractContextManager[None]:
        return self._recorder.drafting() if self._is_costly else nullcontext()

    def _chance(self, draft: DraftToken) -> float:
        return self._record_of(draft).chance(draft.confidence)

    def _record_of(self, draft: DraftToken) -> Acceptance:
        return self._lookups if isinstance(draft, _LookedUp) else self._acceptance

    @property
    def _is_costly(self) -> bool:
        return bool(self._drafter and self._drafter.costly)

    def _load(self) -> int:
        """The streams that share the ring, or 0 if drafts must yield to them or to a prompt."""
        streams = self._scheduler.undisturbed_streams
        return streams if streams and self.policy.drafts_among(streams) else 0
