"""The ring that a server holds, and swapping it for another model's."""

import asyncio
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.rank.metrics import METRICS_EVERY_S
from pipeline.engine.api.engine import Engine
from pipeline.engine.lifecycle.recovery import RingStatus
from pipeline.errors import PipelineError, RingError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends
from pipeline.model.tokenizer.fill_in import marks_of
from pipeline.model.tokenizer.harmony import has_channels
from pipeline.model.tokenizer.thinking import Thinking
from pipeline.params import ContextParams
from pipeline.params.serve import PresetParams

from .presets import Catalogue, Preset
from .responses import ApiError

log = logging.getLogger(__name__)
# A model that failed after the old one had gone is not tried again for this long, since
# clients retry by themselves and each try stops the ring.
RETRY_AFTER_S = 10.0
Result = TypeVar("Result")


class SwapQueue:
    """Admits requests for the loaded model, and makes those for another wait for a swap.

    It belongs to the event loop. Requests enter and leave, and one task makes the swaps.
    Nobody starves: a request passes nobody who waits, except that a swap admits all who were
    waiting for its model. So each waits for at most one turn of every other model.
    """

    def __init__(self) -> None:
        self.held: Hashable | None = None  # None while there is no model to use
        self.inside = 0
        self._waiting: dict[asyncio.Future[None], Hashable | None] = {}  # what each wants
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, wants: Hashable | None) -> None:
        """Wait for a model, or with None for any. Unless this raises, `leave` must follow."""
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiting[waiter] = wants
        self._advance()
        try:
            await asyncio.shield(waiter)
        except asyncio.CancelledError:
            if not waiter.done():
                del self._waiting[waiter]
                self._advance()
            elif not waiter.exception():
                self.leave()
            raise

    def leave(self) -> None:
        self.inside -= 1
        self._changed.set()

    async def next_swap(self) -> Hashable | None:
        """What the longest waiter wants, once nobody is inside. `hold` must follow."""
        while self.inside or not self._waiting:
            self._changed.clear()
            await self._changed.wait()
        self.held = None
        return next(iter(self._waiting.values()))

    def hold(self, model: Hashable | None) -> None:
        self.held = model
        self._admit(filter(self._may_enter, self._waiting))

    def refuse(self, model: Hashable | None, error: Exception) -> None:
        """Fail those who wait for this model, or with None all who wait."""
        for waiter, wants in list(self._waiting.items()):
            if model in (None, wants):
                del self._waiting[waiter]
                waiter.set_exception(error)
        self._advance()

    def _advance(self) -> None:
        self._admit(takewhile(self._may_enter, self._waiting))
        self._changed.set()

    def _may_enter(self, waiter: asyncio.Future[None]) -> bool:
        return self.held is not None and self._waiting[waiter] in (None, self.held)

    def _admit(self, waiters: Iterable[asyncio.Future[None]]) -> None:
        for waiter in list(waiters):
            del self._waiting[waiter]
            self.inside += 1
            waiter.set_result(None)


class Lease(NamedTuple):
    """A request's hold on the ring."""

    engine: Engine
    alias: str
    fallback: bool
    sampling: dict[str, Any]


class Card(NamedTuple):
    """What clients are told of a model."""

    family: str
    context: int
    template: str
    thinks: bool
    fills_in: bool

    @classmethod
    def of(cls, engine: Engine) -> "Card":
        tokenizer = engine.tokenizer
        thinks = Thinking.after(tokenizer, "").expected or has_channels(tokenizer)
        return cls(
            engine.config.architecture,
            engine.context,
            tokenizer.template_source,
            thinks,
            marks_of(tokenizer) is not None,
        )


class Models:
    """The server's ring, which loads the model that waiting requests ask for.

    Making one checks the options and the first model. Everything else belongs to the event loop.
    `options` and `sampling` are those that the command line gave.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        presets: PresetParams | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self.catalogue = Catalogue(options, presets or PresetParams(), sampling or {})
        self.preset = first = self.catalogue.first  # which is loaded, or is being loaded
        try:
            self.engine = Engine(first.params, preset_info=self.catalogue.preset_info(first))
        except PipelineError as error:
            if not first.where:
                raise
            raise type(error)(f"{first.where}: [{first.alias}]: {error}") from None
        self._engine_preset, self._cards = first, dict[ContextParams, Card]()
        self.swaps: Counter[str] = Counter()  # by their outcome
        self.swap_queue = SwapQueue()
        self._outage: tuple[str, str] | None = ("loading", f"loading {first.alias}")
        self._earlier_recoveries = 0
        self._checks: dict[ContextParams, asyncio.Future[None]] = {}
        self._failures: dict[ContextParams, tuple[float, str]] = {}  # until when, and why
        self._tasks: list[asyncio.Task[None]] = []
        self._error: PipelineError | None = None
        self._ended = asyncio.Event()

    def status(self) -> RingStatus:
        """The ring's status, with no wait. The count of recoveries goes on across swaps."""
        status = self.engine.status()
        state, reason = self._outage or (status.state, status.reason)
        recoveries = self._earlier_recoveries + status.recoveries
        return replace(status, state=state, reason=reason, recoveries=recoveries)

    def known_card(self, alias: str) -> Card | None:
        """None for a model that has not been opened."""
        if (params := self._engine_preset.params) not in self._cards:
            self._cards[params] = Card.of(self.engine)
        return self._cards.get(self.catalogue.presets[alias].params)

    async def card(self, preset: Preset) -> Card:
        """This opens the model's description if need be, and loads no weights."""
        if not self.known_card(preset.alias):
            try:
                self._cards[preset.params] = await in_thread(lambda: Card.of(Engine(preset.params)))
            except PipelineError as error:
                raise _cannot_load(preset, error) from None
        return self._cards[preset.params]

    def start(self) -> None:
        if not self._tasks and not self._ended.is_set():
            self._tasks = [asyncio.create_task(self._run()), asyncio.create_task(self._watch())]

    async def failure(self) -> PipelineError | None:
        """Wait until the run has to end, and give the reason, or None after `close`."""
        await self._ended.wait()
        return self._error

    async def close(self) -> None:
        self._end(None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await in_thread(self.engine.close)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Lease]:
        """Wait for this model's turn. A second lease inside the first may wait for ever."""
        preset, fallback = self.catalogue.resolve(name)
        self.start()
        if preset and preset.params != self.preset.params:
            await self._check(preset)
        if self._ended.is_set():
            raise self._unavailable()
        await self.swap_queue.enter(preset and preset.params)
        try:
            preset = preset or self.preset
            yield Lease(self.engine, preset.alias, fallback, dict(preset.sampling))
        finally:
            self.swap_queue.leave()

    async def _check(self, preset: Preset) -> None:
        """Check and download a model, while the present one still serves."""
        params = preset.params
        self._refuse_if_just_failed(preset)
        if params not in self._checks:
            self._checks[params] = check = in_thread(_check_ring, params, self.engine)
            check.add_done_callback(partial(self._checked, preset))
        try:
            await asyncio.shield(self._checks[params])
        except Exception as error:
            raise _cannot_load(preset, error, self._serving) from None
        self._refuse_if_just_failed(preset)

    def _refuse_if_just_failed(self, preset: Preset) -> None:
        until, reason = self._failures.get(preset.params, (0.0, ""))
        if (left := until - time.monotonic()) > 0:
            reason += f". It may be asked for again in {math.ceil(left)} s"
            raise ApiError(503, reason, "model_load_failed", "model")

    @property
    def _serving(self) -> str:
        return "" if self._outage else self.preset.alias

    def _checked(self, preset: Preset, check: asyncio.Future[Any]) -> None:
        del self._checks[preset.params]
        if not check.cancelled() and (error := check.exception()):
            self.swaps["refused"] += 1
            log.warning("%s", _cannot_load(preset, error, self._serving))

    async def _watch(self) -> None:
        while True:
            if monitor := self.engine.monitor:
                monitor.tick()
            await asyncio.sleep(METRICS_EVERY_S)

    async def _run(self) -> None:
        try:
            await self._start_ring()
            while True:
                await self._swap(await self._next_wanted())
        except Exception as error:
            log.debug("the model failed to load", exc_info=True)
            self._end(error if isinstance(error, PipelineError) else RingError(repr(error)))

    async def _next_wanted(self) -> Preset:
        """The model to swap to. While none is loaded, the last one is retried now and then."""
        self.swap_queue.hold(None if self._outage else self.preset.params)
        wanted = None
        with suppress(TimeoutError):
            async with asyncio.timeout(RETRY_AFTER_S if self._outage else None):
                wanted = await self.swap_queue.next_swap()
        presets = self.preset, *self.catalogue.presets.values()
        return next((one for one in presets if one.params == wanted), self.preset)

    async def _swap(self, preset: Preset) -> None:
        old, began = self.preset, time.monotonic()
        log.info("loading %s", preset.alias)
        try:
            await self._load(preset)
        except Exception as error:
            log.debug("a swap failed", exc_info=True)
            self.swaps["failed"] += 1
            await self._go_back(old, preset, error)
        else:
            self.swaps["done"] += 1
            log.info("%s serves, after %.1f s", preset.alias, time.monotonic() - began)

    async def _go_back(self, old: Preset, failed: Preset, cause: Exception) -> None:
        refusal = _cannot_load(failed, cause)
        log.warning("%s", refusal)
        try:
            if old is not failed:
                await self._load(old)
                refusal = _cannot_load(failed, cause, old.alias)
        except Exception as error:
            log.warning("%s", lost := _cannot_load(old, error))
            refusal = ApiError(503, f"{refusal}; {lost}", "model_load_failed", "model")
        self._failures[failed.params] = time.monotonic() + RETRY_AFTER_S, str(refusal)
        if self._outage:
            self._outage = ("broken", str(refusal))
        self.swap_queue.refuse(None if self._outage else failed.params, refusal)

    async def _load(self, preset: Preset) -> None:
        """Load a preset. The present ring closes as late as possible, or stays if it is wanted."""
        self.preset, self._outage = preset, ("loading", f"loading {preset.alias}")
        preset_info = self.catalogue.preset_info(preset)
        if preset is not self._engine_preset or self.engine.status().state in ("closed", "broken"):
            engine = await in_thread(successor, preset.params, preset_info, self.engine)
            await in_thread(self.engine.close)
            self._earlier_recoveries += self.engine.status().recoveries
            self.engine, self._engine_preset = engine, preset
        await self._start_ring()

    async def _start_ring(self) -> None:
        core = await in_thread(self.engine.start)
        self._outage = None
        asyncio.wrap_future(core.ended).add_done_callback(self._ring_ended)

    def _ring_ended(self, ended: asyncio.Future[PipelineError | None]) -> None:
        if error := ended.result():
            self._end(error)

    def _end(self, error: PipelineError | None) -> None:
        if not self._ended.is_set():
            self._error = error
            self._outage = ("broken", str(error)) if error else ("closed", "the server is closing")
            self._ended.set()
            self.swap_queue.refuse(None, self._unavailable())

    def _unavailable(self) -> ApiError:
        return ApiError(503, self.status().reason, "unavailable")


def _cannot_load(preset: Preset, error: BaseException, serving: str = "") -> ApiError:
    reason = str(error) if isinstance(error, PipelineError | OSError) else repr(error)
    message = f"cannot load {preset.alias}: {reason.removesuffix('.')}"
    if serving:
        message += f"; {serving} still serves"
    return ApiError(503, message, "model_load_failed", "model")


def in_thread(job: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
    """On a thread of its own, so that a download holds up neither other jobs nor the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(job(*arguments))
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="swap", daemon=True).start()
    return asyncio.wrap_future(future)


def _check_ring(params: ContextParams, present: Engine) -> None:
    """Raise what can be known to stop this model, and download it. The present ring serves on."""
    if (monitor := present.monitor) and (leaving := monitor.leaving()):
        raise RingError(f"{', '.join(leaving)} would exit with the present ring, as --once says")
    Engine(params).close()  # its config, tokenizer and split
    if (params.backend, params.device) != (present.params.backend, present.params.device):
        Backends(params)
    checkpoint = open_checkpoint(params.model)
    layers = range(checkpoint.config.layers)
    for name in checkpoint.end_tensors() + checkpoint.layer_tensors(layers):
        checkpoint.tensor(name)  # which fetches its shard, and reads no weights


def successor(params: ContextParams, preset_info: PresetInfo, present: Engine) -> Engine:
    """An engine that is not started yet, and will wait for no worker that the present one lacks."""
    preset_info = preset_info._replace(follows=True, keeps_workers=not params.local)
    if not params.local:  # whose workers are started afresh
        members = present.status().members
        missing = (one.address for one in members if one.reason or one.state == "awaited")
        preset_info = preset_info._replace(missing=frozenset(missing))
    return Engine(params, preset_info=preset_info)
