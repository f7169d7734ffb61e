"""The Python API: a model on a ring, with this process as its head."""

import asyncio
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pipeline.address import Address
from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.experts.peers import applied_mode
from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.launch.local import LocalWorkers
from pipeline.cluster.plan import Planner
from pipeline.cluster.protocol import RankReport
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.comm.dump import check_folder
from pipeline.engine.core import Engine
from pipeline.engine.kv_cache.prefix_cache import StateLostError
from pipeline.engine.lifecycle.monitor import Monitor
from pipeline.engine.lifecycle.recovery import RingStatus
from pipeline.engine.output.sampling import LogitOptions
from pipeline.engine.output.tasks import Completion, Generating, Step
from pipeline.engine.prompts import Prompt, Prompts
from pipeline.engine.request import Pin, Request
from pipeline.engine.sessions import TRIES, Messages, OutdatedError, check_target
from pipeline.engine.speculative.drafters import open_drafter
from pipeline.errors import InputError, RingError
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.config import ModelConfig
from pipeline.model.sampling_defaults import sampling_defaults
from pipeline.model.tokenizer import Tokenizer, load_tokenizer
from pipeline.options import path as as_path
from pipeline.params import CommParams, ContextParams, SamplingParams
from pipeline.params.ring import SOLO
from pipeline.placement import place_layers
from pipeline.trace.file import check_path

from . import perplexity

log = logging.getLogger(__name__)


class Generation:
    """A request under way. Iterate it, with `for` or `async for`, to get the text as it comes.

    Leaving the loop early, or an interrupt or cancellation while waiting, ends the request.
    """

    def __init__(
        self,
        engine: Engine,
        make_task: Callable[[Callable[[Step], None]], Generating],
        owner: object,
    ) -> None:
        self._engine = engine
        self._owner = owner  # a Ring or Conversation, which closes once nothing refers to it
        self._steps: list[Step] = []
        self._wakers: list[Callable[[], object]] = []  # one for each reader
        # The task must not refer back to this, or a reply's tokens would wait for the collector.
        wakers = self._wakers
        self._task = make_task(partial(_add, self._steps, wakers))
        self._outcome = self._task.outcome
        self._outcome.add_done_callback(lambda _: _wake(wakers))
        engine.submit(self._task)

    def done(self) -> bool:
        return self._outcome.done()

    @property
    def step_count(self) -> int:
        """How many steps there have been so far. Not public."""
        return len(self._steps)

    def cancel(self) -> None:
        """Stop soon. The result is what there is by then, with the reason "cancelled"."""
        if not self.done():
            self._engine.cancel(self._task)

    def result(self) -> Completion:
        try:
            return self._outcome.result()
        finally:
            self.cancel()

    async def aresult(self) -> Completion:
        try:
            return await asyncio.wrap_future(self._outcome)
        finally:
            self.cancel()

    def __iter__(self) -> Iterator[str]:
        news = threading.Event()
        with self._reading(news.set) as batches:
            for steps in batches:
                if not steps:
                    news.wait()
                    news.clear()
                yield from (step.text for step in steps if step.text)

    async def __aiter__(self) -> AsyncIterator[str]:
        async with contextlib.aclosing(self.steps()) as batches:
            async for steps in batches:
                for step in steps:
                    if step.text:
                        yield step.text

    async def steps(self, idle_s: float | None = None) -> AsyncGenerator[list[Step], None]:
        """All the steps that are new, each time; none after `idle_s` without any. Not public."""
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        waiting = False

        def wake() -> None:
            nonlocal waiting
            if waiting:  # a reader that is busy or slow costs the engine nothing
                waiting = False
                loop.call_soon_threadsafe(news.set)

        with self._reading(wake) as batches:
            while True:
                news.clear()
                waiting = True  # before the look, so that a step after it is not missed
                steps = next(batches, None)
                if steps is None:
                    return
                if not steps:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(idle_s):
                            await news.wait()
                        continue
                waiting = False
                yield steps

    @contextlib.contextmanager
    def _reading(self, wake: Callable[[], object]) -> Iterator[Iterator[list[Step]]]:
        self._wakers.append(wake)
        try:
            yield self._read()
        finally:
            self._wakers.remove(wake)
            self.cancel()

    def _read(self) -> Iterator[list[Step]]:
        """The new steps, and none whenever the reader has to wait for more."""
        read = 0
        while not self.done() or read < len(self._steps):
            steps = self._steps[read:]
            read += len(steps)
            yield steps
        self._outcome.result()


def _add(steps: list[Step], wakers: list[Callable[[], object]], step: Step) -> None:
    steps.append(step)
    _wake(wakers)


def _wake(wakers: list[Callable[[], object]]) -> None:
    for wake in list(wakers):
        with contextlib.suppress(RuntimeError):  # its event loop has closed
            wake()


class Conversation:
    """A series of turns. It pins their state, so that each computes only what its prompt adds."""

    def __init__(self, ring: "Ring") -> None:
        self._ring = ring
        self._pin = Pin()
        self._last: Generation | None = None
        self._engine: Engine | None = None  # while the ranks may hold something of it
        self._tokens: list[int] = []  # from which its state can be computed again

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Generation:
        """As Ring.stream, with the whole conversation so far as the prompt.

        A turn that is still running is cancelled.
        """
        if self._last:
            self._last.cancel()
        self._last = last = self._ring._submit(prompt, raw, sampling, self)
        self._engine, self._tokens = last._engine, last._task.request.tokens
        return last

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        return self.stream(prompt, raw=raw, **sampling).result()

    def save(self, path: str | os.PathLike[str]) -> int:
        """Write its state to a file once a running turn has ended. Returns how many tokens."""
        return save_with(self, Path(as_path(path)), [])

    def restore(self, path: str | os.PathLike[str]) -> int:
        """Take a file's state for its own. Returns how many tokens.

        A file that is damaged or another model's raises InputError, and changes nothing.
        """
        file, engine = Path(as_path(path)), self._ring._started()
        try:
            pin, tokens = engine.sessions.restore(file, engine.expert_mode == SOLO)
        except OutdatedError as error:
            log.warning("%s, so the state of its tokens is computed again", error)
            return len(self.generate(error.tokens, max_tokens=1).prompt_tokens)
        self.close()
        self._pin, self._engine, self._tokens = pin, engine, tokens
        return len(tokens)

    def close(self) -> None:
        """Free its cache on every rank. A later turn starts afresh."""
        if self._last:
            self._last.cancel()
        if self._engine:
            self._engine.unpin(self._pin)
        self._last, self._engine, self._tokens = None, None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Ring:
    """Options are named as the flags are: `Ring("model.gguf", local=2, comm_datatype="f16")`.

    Making one checks the options and the model. The ranks meet and load on `with`, `async with`
    or the first request. Any number of threads and tasks may then use it at once.
    """

    def __init__(
        self, model: str | os.PathLike[str] | ContextParams | Checkpoint, /, **options: Any
    ) -> None:
        opened = None
        if isinstance(model, Checkpoint):  # one that has no files, such as a bench's random model
            opened, model = model, model.name
        base = model.as_options() if isinstance(model, ContextParams) else {"model": model}
        if "comm" in options:
            base = {name: value for name, value in base.items() if name not in CommParams.options()}
        self.params = params = ContextParams.of(**(base | options))
        if params.is_worker:
            worker = f"rank {params.rank}" if params.rank else "a worker"
            raise InputError(f"a Ring is rank 0; start {worker} with pipeline-run")
        if params.trace:
            check_path(params.trace, params.model)
        if params.dump_folder and params.ranks == 1 and not params.discover:
            log.warning("--dump-folder stays empty, since a ring of one rank sends nothing")
        if params.dump_folder:
            check_folder(params.dump_folder)
        self._checkpoint = opened or open_checkpoint(params.model)
        config = self._checkpoint.config
        if not params.optimize:  # which may leave ranks out
            place_layers(config.layers, params.ranks)  # only to refuse too many now
        place_experts(params, config)  # and a bad pattern
        self.context = params.context or config.context
        if self.context > config.context:
            log.warning("the model was made for %d tokens, and -c allows more", config.context)
        self._tokenizer = load_tokenizer(self._checkpoint)
        self.sampling_defaults = sampling_defaults(self._checkpoint)
        self._prompts = Prompts(self._tokenizer, config.vocabulary, self.context)
        self._drafter = open_drafter(params, self._checkpoint, self._tokenizer, self.context)
        self.load_s = 0.0
        self._engine: Engine | None = None
        self._front: Callable[[Address], Address] | None = None
        self._preset_info, self._is_server = PresetInfo(), False
        self._starting = threading.Lock()
        self._parts = ExitStack()
        self._close = weakref.finalize(self, self._parts.close)

    def __enter__(self) -> Self:
        self._started()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.__enter__)
        except asyncio.CancelledError:
            self.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Fail open requests, let the workers go, and stop those that `local` started."""
        self._close()

    def wait(self) -> None:
        """Block until the ring is closed, or raise its failure when there is one."""
        if error := self._started().ended.result():
            raise error

    def tokenize(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """The ids that a request with this prompt would start from. Starts no rank."""
        return list(self._prompts.prepare(prompt, raw).tokens)

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Generation:
        """Start a request. Text is one user message unless `raw`; messages or ids work too."""
        return self._submit(prompt, raw, sampling, None)

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        return self.stream(prompt, raw=raw, **sampling).result()

    async def agenerate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        if not self.load_s:
            await self.__aenter__()
        if (schema := sampling.pop("json_schema", None)) is not None:  # compiling takes a while
            prompt = await asyncio.to_thread(self._prompts.prepare, prompt, raw, schema)
        return await self.stream(prompt, raw=raw, **sampling).aresult()

    def conversation(self) -> Conversation:
        return Conversation(self)

    def perplexity(
        self, text: str, *, progress: Callable[[int, int], None] = lambda done, windows: None
    ) -> perplexity.Perplexity:
        """Over windows of `context` tokens if that option was given, and otherwise of 512."""
        window = perplexity.window_size(self.params.context, self.context)
        tokens = self._tokenizer.encode(text)
        perplexity.count_windows(len(tokens), window)  # refused before any rank is started
        return perplexity.measure(self._started(), tokens, window, self._tokenizer.bos, progress)

    def ranks(self) -> list[RankReport]:
        """Each rank's layers, backend, traffic and memory so far."""
        return self._started().reports()

    @property
    def recoveries(self) -> int:
        """How often the ring has been formed again after a loss."""
        return status_of(self).recoveries

    def _submit(
        self,
        prompt: Prompt,
        raw: bool,
        sampling: dict[str, Any],
        owner: Conversation | None,
        group: str = "",
    ) -> Generation:
        mode = sampling.pop("expert_mode", None)
        mode = None if mode is None else self.params.checked_mode(mode)
        logit_options = LogitOptions.taken_from(sampling, self._checkpoint.config.vocabulary)
        logit_options = replace(logit_options, lists_top=not self._is_server)
        schema = sampling.pop("json_schema", None)
        params = SamplingParams.of(**self.sampling_defaults | sampling)
        prepared = self._prompts.prepare(prompt, raw, schema)
        tokens = list(prepared.tokens)
        engine, applied = self._started(), partial(applied_mode, self.params)
        pin, solo = owner._pin if owner else None, (mode or engine.expert_mode) == SOLO
        request = Request(tokens, len(tokens) - 1, pin, solo, group=group)
        context = engine.cache_setup.context_for(request)
        task = partial(
            Generating, request, prepared, params, logit_options, self._tokenizer, context, applied
        )
        return Generation(engine, task, owner or self)

    def _started(self) -> Engine:
        with self._starting:
            try:
                return self._engine if self._engine and self.load_s else self._start()
            except BaseException:
                self.close()
                raise

    def _start(self) -> Engine:
        self._refuse_if_closed()
        began, params, checkpoint = time.monotonic(), self.params, self._checkpoint
        workers = None
        if params.local and params.local > 1:
            # Every shard is needed on this machine, so one process fetches them, with one bar.
            checkpoint.fetch(checkpoint.layer_tensors(range(checkpoint.config.layers)))
            workers = LocalWorkers(params, self._front)
            params = workers.head_params
        runner = ModelRunner(params)
        planner = Planner(self.params, checkpoint, params.named_workers)
        self._refuse_if_closed()
        exits = self._parts.enter_context(workers).exits if workers else dict
        self._engine = engine = Engine(
            params,
            checkpoint,
            planner,
            runner,
            exits,
            self._preset_info,
            self._tokenizer.end_tokens,
            self._drafter,
            self._is_server,
        )
        self._parts.callback(engine.close)
        self._refuse_if_closed()
        engine.wait_until_ready()
        self.load_s = time.monotonic() - began
        return engine

    def _refuse_if_closed(self) -> None:
        if not self._close.alive:
            self._parts.close()
            raise RingError("the ring is closed")


def engine_of(ring: Ring) -> Engine:
    """For the benches, which need more than the public API. Starts the ring."""
    return ring._started()


def config_of(ring: Ring) -> ModelConfig:
    return ring._checkpoint.config


def tokenizer_of(ring: Ring) -> Tokenizer:
    return ring._tokenizer


def prompts_of(ring: Ring) -> Prompts:
    return ring._prompts


def status_of(ring: Ring) -> RingStatus:
    """For any thread, at any time. It never waits, and starts nothing."""
    if ring._engine:
        return ring._engine.status()
    state = "loading" if ring._close.alive else "closed"
    return RingStatus(state=state, reason="", recoveries=0, members=())


def monitor_of(ring: Ring) -> Monitor | None:
    """None until the ring has begun to start."""
    return ring._engine.monitor if ring._engine else None


def ring_in(preset_info: PresetInfo, params: ContextParams) -> Ring:
    """For a server, whose rings take turns, and keep prefixes unless they are told otherwise."""
    ring = Ring(params, prefix_cache=params.prefix_cache or "on")
    ring._preset_info, ring._is_server = preset_info, True
    if params.max_memory:
        ring._prompts.grammars.limit_cursors(params.request_memory // params.parallel)
    return ring


def stream_in(group: str, ring: Ring, prompt: Prompt, sampling: dict[str, Any]) -> Generation:
    """For a server: one choice of a request, whose choices must not hold up other requests."""
    return ring._submit(prompt, False, sampling, None, group)


def fronted_ring(params: ContextParams, front: Callable[[Address], Address]) -> Ring:
    """A --local ring with a proxy before each rank's port, as LocalWorkers describes."""
    ring = Ring(params)
    ring._front = front
    return ring


def save_with(conversation: Conversation, path: Path, messages: Messages) -> int:
    """Save a conversation with a chat's messages. Evicted or lost state is computed again."""
    check_target(path)
    if conversation._last:
        wait([conversation._last._outcome])
    tokens = conversation._tokens[:-1] or conversation._tokens
    for left in reversed(range(TRIES)):
        if not (engine := conversation._engine):
            raise InputError(
                "the conversation has nothing to save: it has had no turn, or is closed"
            )
        try:
            return engine.sessions.save(conversation._pin, path, messages)
        except StateLostError:
            if left and conversation._engine:
                conversation.generate(tokens, max_tokens=1)
    raise RingError(
        f"the state for {path.name} was lost {TRIES} times before it could be saved, since memory "
        "is short or the ring keeps changing"
    )


def can_rewind(conversation: Conversation, position: int) -> bool:
    """Between turns: whether the state, if it were saved, could go on from that position."""
    return conversation._ring._started().sessions.can_rewind(conversation._pin, position)


def restore_for_all(ring: Ring, path: Path) -> int:
    """Put a session in the prefix cache, unpinned. Returns how many tokens a prompt can reuse."""
    with ring.conversation() as conversation:
        conversation.restore(path)
        return ring._started().sessions.unpin(conversation._pin)


def before_next_turn(messages: Any) -> Any:
    """Messages that a template writes as it will once the user has answered.

    Many leave out a reply's thinking from then on, and saved state cannot always go back so far.
    """
    last = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last, dict) and last.get("role") == "assistant" and not last.get("tool_calls"):
        return [*messages, {"role": "user", "content": ""}]
    return messages
