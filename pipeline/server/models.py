"""The ring that a server holds, and swapping it for another model's."""

import asyncio
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.rank.metrics import METRICS_EVERY_S
from pipeline.cluster.worker.standby import Takeover, own_options
from pipeline.engine.api.engine import Engine
from pipeline.engine.lifecycle.recovery import RingStatus
from pipeline.errors import EncoderModelError, PipelineError, RingError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.encoder.bert_files import BertFiles, describe_bert
from pipeline.model.files.hub_id import HubId
from pipeline.model.shard import Backends
from pipeline.model.tokenizer.fill_in import marks_of
from pipeline.model.tokenizer.harmony import has_channels
from pipeline.model.tokenizer.thinking import Thinking
from pipeline.options import pick
from pipeline.params import ContextParams, SamplingParams
from pipeline.params.serve import PresetParams

from .catalogue import Catalogue
from .presets import Preset
from .responses import ApiError
from .swap_queue import SwapQueue

log = logging.getLogger(__name__)
# A model that failed after the old one had gone is not tried again for this long, since
# clients retry by themselves and each try stops the ring.
RETRY_AFTER_S = 10.0
_SCAN_EVERY_S = 2.0
_IDLE = "idle", "no model is loaded"
_STANDBY = "standby", "this is a standby, which serves once its head is lost"
_GONE = "closed", "broken"
Result = TypeVar("Result")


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
    sees: bool
    role: str = "completion"  # or "embedding" or "rerank", for a model that writes no text

    @classmethod
    def of_encoder(cls, files: BertFiles) -> "Card":
        role = "rerank" if files.pooler.is_scorer else "embedding"
        return cls(files.config.family, files.pooler.most_tokens, "", False, False, False, role)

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
            engine.sees,
            "embedding" if engine.only_embeds else "completion",
        )


class Models:
    """The server's ring, which loads the model that waiting requests ask for.

    Making one checks the options and the first model. Everything else belongs to the event loop.
    `options`, `sampling` and `system` are those that the command line gave. A standby serves
    nothing until `takeover` has its result.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        presets: PresetParams | None = None,
        sampling: Mapping[str, Any] | None = None,
        system: str | None = None,
        takeover: "Future[Takeover] | None" = None,
    ) -> None:
        self._options, self._settings = options, presets or PresetParams()
        self.system, self._takeover = system, takeover
        own = own_options(options) if takeover else options
        self.catalogue = Catalogue(own, self._settings, sampling or {})
        self.preset = first = self.catalogue.first  # which is loaded, is being loaded, or was last
        self.engine: Engine | None = None  # until a model is asked for
        self._outage: tuple[str, str] | None = _STANDBY if takeover else _IDLE
        if first and not takeover:
            try:
                self.engine = Engine(first.params, preset_info=self._info(first), shows_start=True)
            except PipelineError as error:
                if not first.where:
                    raise
                raise type(error)(f"{first.where}: [{first.alias}]: {error}") from None
            self._outage = ("loading", f"loading {first.alias}")
        self._inherited: Takeover | None = None  # until the ring that it stands for has served
        self._cards: dict[ContextParams, Card] = {}
        self._engine_preset = first
        self.swaps: Counter[str] = Counter()  # by their outcome
        self.swap_queue = SwapQueue()
        self._wanted: dict[Hashable, Preset] = {}
        self._earlier_recoveries = 0
        self._used_at = self._scanned_at = time.monotonic()
        self._jobs: dict[Hashable, asyncio.Future[None]] = {}  # that several requests may await
        self._failures: dict[ContextParams, tuple[float, str]] = {}  # until when, and why
        self._tasks: list[asyncio.Task[None]] = []
        self._error: PipelineError | None = None
        self._ended = asyncio.Event()

    @property
    def params(self) -> ContextParams:
        return self.preset.params if self.preset else self.catalogue.base

    @property
    def alias(self) -> str:
        """Of the model that is loaded, or is being loaded. Otherwise it is empty."""
        return self.preset.alias if self.preset and self._outage != _IDLE else ""

    @property
    def unloads_in_s(self) -> float | None:
        if self._outage or not (after_s := self._settings.unload_after):
            return None
        return after_s if self.swap_queue.inside else self._used_at + after_s - time.monotonic()

    def status(self) -> RingStatus:
        """The ring's status, with no wait. The count of recoveries goes on across swaps."""
        status = self.engine.status() if self.engine else RingStatus("", "", 0, ())
        state, reason = self._outage or (status.state, status.reason)
        recoveries = self._earlier_recoveries + status.recoveries
        return replace(status, state=state, reason=reason, recoveries=recoveries)

    def known_card(self, alias: str) -> Card | None:
        """None for a model that has not been opened."""
        if self.engine and self._engine_preset and self._engine_preset.params not in self._cards:
            self._cards[self._engine_preset.params] = Card.of(self.engine)
        if encoder := self.catalogue.encoders.get(alias):
            return Card.of_encoder(encoder.files)
        preset = self.catalogue.presets.get(alias)
        return self._cards.get(preset.params) if preset else None

    async def card(self, preset: Preset) -> Card:
        """This opens the model's description if need be, and loads no weights."""
        if not (card := self.known_card(preset.alias)):
            try:
                card = self._cards[preset.params] = await in_thread(_card_of, preset.params)
            except PipelineError as error:
                raise _cannot_load(preset, error) from None
        return card

    async def offered(self) -> list[str]:
        """Every alias, with those that have come just now."""
        self.catalogue.reread()
        if self.catalogue.offers_pulled:
            self._scanned_at = time.monotonic()
            await self._shared("scan", self.catalogue.rescan)
        return self.catalogue.offered

    async def offered_lately(self) -> list[str]:
        """As `offered`, for a caller that asks again and again."""
        is_fresh = time.monotonic() < self._scanned_at + _SCAN_EVERY_S
        return self.catalogue.offered if is_fresh else await self.offered()

    async def find(self, name: str | None, may_pull: bool = False) -> tuple[Preset, bool]:
        """The model that answers to a name, and whether it is only a fallback."""
        if alias := self.catalogue.encoder_named(name or ""):
            return Preset(alias, self.catalogue.base, {}), False
        preset, fallback = await self._resolve(name, may_pull)
        return preset or await self._unnamed(), fallback

    async def resolve(self, name: str | None) -> tuple[Preset | None, bool]:
        """As the catalogue's, for a request that needs the model now."""
        if self._outage == _STANDBY:
            raise ApiError(503, _STANDBY[1], "standby")
        return await self._resolve(name, self._settings.allow_pull)

    async def pull(self, name: str) -> None:
        if not self._settings.allow_pull:
            message = "this server downloads nothing for a client; --allow-pull would let it"
            raise ApiError(403, message, "pull_not_allowed", "model")
        from pipeline.model.pull import pull  # which imports the hub's client

        log.info("pulling %.200r for a client", name)
        try:
            await self._shared(("pull", name), pull, name)
        except PipelineError as error:
            raise ApiError(404, str(error), "model_not_found", "model") from None
        await in_thread(self.catalogue.rescan)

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
        for encoder in self.catalogue.encoders.values():
            encoder.close()
        if self.engine:
            await in_thread(self.engine.close)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Lease]:
        """Wait for this model's turn. A second lease inside the first may wait for ever."""
        self.start()
        if alias := self.catalogue.encoder_named(name or ""):
            raise _writes_no_text(alias)
        preset, fallback = await self.resolve(name)
        if not (preset or self.preset):
            preset = await self._unnamed()
        if preset and preset.params != (self.preset and self.preset.params):
            await self._check(preset)
        if self._ended.is_set():
            raise self._unavailable()
        if preset:
            self._wanted[preset.params] = preset
        await self.swap_queue.enter(preset and preset.params)
        try:
            preset = preset or self._present()
            assert self.engine
            yield Lease(self.engine, preset.alias, fallback, dict(preset.sampling))
        finally:
            self._used_at = time.monotonic()
            self.swap_queue.leave()

    async def _resolve(self, name: str | None, may_pull: bool) -> tuple[Preset | None, bool]:
        """A model that has been removed since the last look must not be downloaded again."""
        catalogue = self.catalogue
        catalogue.reread()
        preset = catalogue.look_up(name) if name else None
        if name and not (preset and (preset.alias == self.alias or catalogue.is_configured(name))):
            await self.offered()
            if may_pull and not catalogue.look_up(name) and HubId.parse(name):
                await self.pull(name)
        return catalogue.resolve(name)

    async def _unnamed(self) -> Preset:
        """The model for a request that names none."""
        if self.preset:
            return self._present()
        await self.offered()
        if len(aliases := list(self.catalogue.presets)) == 1:
            return self.catalogue.presets[aliases[0]]
        advice = "name one that /v1/models lists" if aliases else "pipeline-ctl pull would add one"
        raise ApiError(404, f"no model is loaded; {advice}", "model_not_found", "model")

    def _present(self) -> Preset:
        """The loaded model, with the sampling that its preset has now."""
        assert self.preset
        latest = self.catalogue.presets.get(self.preset.alias)
        return latest if latest and latest.params == self.preset.params else self.preset

    def _shared(
        self, key: Hashable, job: Callable[..., None], *arguments: object
    ) -> Awaitable[None]:
        """A job on a thread, which all who ask for it meanwhile share, and none can cancel."""

        def forget(done: asyncio.Future[None]) -> None:
            del self._jobs[key]
            done.exception()  # or asyncio would log one that nobody awaits any more

        if key not in self._jobs:
            self._jobs[key] = in_thread(job, *arguments)
            self._jobs[key].add_done_callback(forget)
        return asyncio.shield(self._jobs[key])

    async def _check(self, preset: Preset) -> None:
        """Check and download a model, while the present one still serves."""
        params = preset.params
        self._refuse_if_just_failed(preset)
        is_new, check = (
            params not in self._jobs,
            self._shared(params, _check_ring, params, self.engine),
        )
        if is_new:
            self._jobs[params].add_done_callback(partial(self._checked, preset))
        try:
            await check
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
        return "" if self._outage else self.alias

    def _checked(self, preset: Preset, check: asyncio.Future[Any]) -> None:
        if not check.cancelled() and (error := check.exception()):
            self.swaps["refused"] += 1
            log.warning("%s", _cannot_load(preset, error, self._serving))

    async def _watch(self) -> None:
        while True:
            if self.engine and (monitor := self.engine.monitor):
                monitor.tick()
            await asyncio.sleep(METRICS_EVERY_S)

    async def _run(self) -> None:
        try:
            if self._takeover:
                await self._take_over(await asyncio.wrap_future(self._takeover))
            elif self.engine:
                await self._start_ring(self.engine)
            while True:
                if preset := await self._next_wanted():
                    await self._swap(preset)
                elif (left_s := self.unloads_in_s) is not None and left_s <= 0:
                    await self._unload()
        except Exception as error:
            log.debug("the model failed to load", exc_info=True)
            self._end(error if isinstance(error, PipelineError) else RingError(repr(error)))

    async def _take_over(self, takeover: Takeover) -> None:
        """Serve the lost head's model under its name, and with its defaults but for our own."""
        assert self.preset
        known, own = takeover.succession, self.preset
        sampling = pick(known.sampling, SamplingParams.options()) | dict(own.sampling)
        preset = Preset(known.alias or own.alias, takeover.head_params(self._options), sampling)
        self.system = known.system if self.system is None else self.system
        self.catalogue.adopt(preset)
        self.preset, self._inherited = preset, takeover
        self._earlier_recoveries += 1
        await self._swap(preset)

    async def _next_wanted(self) -> Preset | None:
        """The model to swap to, if any is due. One that has failed is retried now and then."""
        self.swap_queue.hold(None if self._outage else self.params)
        is_broken = self._outage not in (None, _IDLE)
        try:
            async with asyncio.timeout(RETRY_AFTER_S if is_broken else self.unloads_in_s):
                wanted = await self.swap_queue.next_swap()
        except TimeoutError:
            return self.preset if is_broken else None
        if not (
            preset := self._wanted.get(wanted, self.preset)
        ):  # the one that it meant has failed
            self.swap_queue.refuse(None, ApiError(503, _IDLE[1], "model_load_failed", "model"))
        return preset

    async def _unload(self) -> None:
        log.info(
            "unloading %s, which no request has needed for %g s",
            self.alias,
            self._settings.unload_after,
        )
        self.swap_queue.hold(None)
        self._outage = _IDLE
        await self._close_ring(unload=True)

    async def _close_ring(self, unload: bool = False) -> None:
        if engine := self.engine:
            self.known_card("")  # which keeps its card
            await in_thread(engine.close, unload)
            self._earlier_recoveries += engine.status().recoveries
            self.engine = None

    async def _swap(self, preset: Preset) -> None:
        old, began = None if self._outage == _IDLE else self.preset, time.monotonic()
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

    async def _go_back(self, old: Preset | None, failed: Preset, cause: Exception) -> None:
        refusal = _cannot_load(failed, cause)
        log.warning("%s", refusal)
        if not old:
            await self._close_ring()
            self.preset, self._outage = None, _IDLE
        elif old is not failed:
            try:
                await self._load(old)
                refusal = _cannot_load(failed, cause, old.alias)
            except Exception as error:
                log.warning("%s", lost := _cannot_load(old, error))
                refusal = ApiError(503, f"{refusal}; {lost}", "model_load_failed", "model")
        self._failures[failed.params] = time.monotonic() + RETRY_AFTER_S, str(refusal)
        if old and self._outage:
            self._outage = ("broken", str(refusal))
        self.swap_queue.refuse(None if old and self._outage else failed.params, refusal)

    async def _load(self, preset: Preset) -> None:
        """Load a preset. The present ring closes as late as possible, or stays if it is wanted."""
        self.preset, self._outage = preset, ("loading", f"loading {preset.alias}")
        engine, info = self.engine, self._info(preset)
        if not engine or preset is not self._engine_preset or engine.status().state in _GONE:
            engine = await in_thread(successor, preset.params, info, self.engine, self._inherited)
            await self._close_ring()
            self.engine, self._engine_preset = engine, preset
        await self._start_ring(engine)

    def _info(self, preset: Preset) -> PresetInfo:
        return self.catalogue.preset_info(preset)._replace(system=self.system)

    async def _start_ring(self, engine: Engine) -> None:
        core = await in_thread(engine.start)
        self._outage = self._inherited = None
        self._used_at = time.monotonic()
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


def _card_of(params: ContextParams) -> Card:
    try:
        return Card.of(Engine(params))
    except EncoderModelError:
        return Card.of_encoder(describe_bert(params.model))


def _writes_no_text(alias: str) -> ApiError:
    message = f"{alias} is an encoder, which embeds or reranks, and writes no text"
    return ApiError(400, message, "invalid_value", "model")


def _cannot_load(preset: Preset, error: BaseException, serving: str = "") -> ApiError:
    if isinstance(error, EncoderModelError):
        return _writes_no_text(preset.alias)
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


def _check_ring(params: ContextParams, present: Engine | None) -> None:
    """Raise what can be known to stop this model, and download it. The present ring serves on."""
    if present and (monitor := present.monitor) and (leaving := monitor.leaving()):
        raise RingError(f"{', '.join(leaving)} would exit with the present ring, as --once says")
    Engine(params).close()  # its config, tokenizer and split
    if present and (params.backend, params.device) != (
        present.params.backend,
        present.params.device,
    ):
        Backends(params)
    checkpoint = open_checkpoint(params.model)
    for name in checkpoint.all_tensors():
        checkpoint.tensor(name)  # which fetches its shard, and reads no weights


def successor(
    params: ContextParams, info: PresetInfo, present: Engine | None, takeover: Takeover | None
) -> Engine:
    """An engine that is not started yet, and will wait for no worker that the last ring lacked."""
    members = present.status().members if present else ()
    if present or takeover:
        info = info._replace(follows=True, keeps_workers=not params.local)
    if not params.local:  # whose workers are started afresh
        missing = frozenset(one.address for one in members if not one.is_sound)
        info = info._replace(missing=missing, names={one.address: one.name for one in members})
    if not takeover:
        return Engine(params, preset_info=info, shows_start=True)
    known = takeover.succession
    missing = info.missing | {known.head, *known.absent}
    info = info._replace(missing=missing, names=known.names, succession=known)
    runner = None if present else takeover.runner
    return Engine(params, checkpoint=takeover.checkpoint, preset_info=info, runner=runner)
