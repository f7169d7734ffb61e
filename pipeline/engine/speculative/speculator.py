"""The speculator, which gets draft tokens and makes runs of them as the policy allows.

A request's leading run starts with its last real token. Others follow it, each in a batch of its
own, while the head has nothing better to do.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from pipeline.batch import Batch
from pipeline.engine.request import MAX_DRAFT_TOKENS, DraftCounts, DraftToken, Request
from pipeline.engine.scheduler import Scheduler, Work
from pipeline.params import AUTO, DraftOptions
from pipeline.trace.recorder import Recorder

from .drafters import Drafter, Proposer
from .policy import Acceptance, Policy, Run, Timings

_PROBE_EVERY = 32  # tokens, at which a costly drafter that does not pay is tried again


@dataclass
class _Stream:
    """A request that is being drafted for."""

    proposer: Proposer
    ready: bool = False  # it has read the prompt
    asked_at: int = 0  # the request's length at the last proposal
    stuck_at: int = 0  # and when the proposer last had none to give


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

    def __init__(self, scheduler: Scheduler, sparsity: float) -> None:
        self.totals = DraftCounts()  # any thread may read them
        self._scheduler, self._sparsity = scheduler, sparsity
        self._drafter: Drafter | None = None
        self._options = DraftOptions()
        self._streams: dict[Request, _Stream] = {}
        self._acceptance = Acceptance()
        self.fit(Setting(1, 1, False, Recorder()))

    def use(self, options: DraftOptions, load: Callable[[], Drafter] | None) -> None:
        """Close the present drafter, and forget what was learnt of it."""
        drafter, self._drafter, self._streams = self._drafter, None, {}
        if drafter:
            drafter.close()
        self._options, self._drafter = options, load() if load else None
        self._acceptance = Acceptance()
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
            if len(draft_tokens) < run.tokens and not (
                self._wants_draft(request, stream, run, streams) and self._propose(request, stream)
            ):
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
                        stream.ready = stream.proposer.catch_up(request.tokens)
                    return _DRAFTED
                if streams and (progress := self._follow(request, stream, streams)).is_busy:
                    return progress
        return _IDLE

    def judge(self, draft: DraftToken, token: int) -> None:
        """Learn whether a draft token was right. One that was never sent teaches as much."""
        self._acceptance.add(draft.confidence, draft.token == token)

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
        unknown = self._acceptance.usual if self._is_costly else 1.0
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

        grows = not unsent or (
            run.tokens == len(unsent) < policy.length
            and self._wants_draft(request, stream, run, streams)
        )
        if grows and may_spend(timings.propose.first) and self._propose(request, stream):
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

    def _propose(self, request: Request, stream: _Stream) -> bool:
        """Give the request one more draft token, if there is one whose logits could be of use."""
        tokens, draft_tokens = request.tokens, request.draft_tokens
        most = min(MAX_DRAFT_TOKENS, request.max_length - len(tokens) - 1)
        if len(draft_tokens) >= most or stream.stuck_at == len(tokens):
            return False
        with self._drafting():
            stream.ready = stream.proposer.catch_up(tokens)
            if not stream.ready:
                return False
            began, stream.asked_at = perf_counter(), len(tokens)
            if draft := stream.proposer.propose(tokens, [one.token for one in draft_tokens]):
                self._timings.propose.add(perf_counter() - began)
        if not draft or draft.token in request.end_tokens:
            stream.stuck_at = len(tokens)
            return False
        draft_tokens.append(draft)
        return True

    def _stream(self, request: Request) -> _Stream | None:
        if request not in self._streams and self._drafter and request.sampling:
            self._sweep()
            self._streams[request] = _Stream(self._drafter.begin(request.sampling))
            request.drafts.total = self.totals
        return self._streams.get(request)

    def _sweep(self) -> None:
        for request in self._streams.keys() - self._scheduler.running:
            self._streams.pop(request).proposer.close()

    def _drafting(self) -> AbstractContextManager[None]:
        return self._recorder.drafting() if self._is_costly else nullcontext()

    def _chance(self, draft: DraftToken) -> float:
        return self._acceptance.chance(draft.confidence)

    @property
    def _is_costly(self) -> bool:
        return bool(self._drafter and self._drafter.costly)

    def _load(self) -> int:
        """The streams that share the ring, or 0 if drafts must yield to them or to a prompt."""
        streams = self._scheduler.undisturbed_streams
        return streams if streams and self.policy.drafts_among(streams) else 0
