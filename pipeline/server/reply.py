"""One request for text, from its place in the queue to its last byte.

It holds its place and its model only while it computes. Writing goes on beside that, at the
client's pace, so a slow reader keeps nothing that another request could want.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from starlette.datastructures import State
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..engine.generation import Generation
from ..engine.tasks import Completion, Step
from ..params.combined import SOLO
from .asks import Ask
from .choices import Choice, Entry, usage
from .encoding import event, json_response
from .errors import ApiError, as_api_error
from .events import DONE, EventStream
from .guard import OUTCOME

Result = TypeVar("Result")

_CLIENT_LEFT = 499
_STEPS_A_WRITE = 64
# Waking the event loop for every token of every stream would take the GIL and a core from the
# engine. So fast streams write together, on a common beat, which slows as they grow in number.
_BEAT_S_A_STREAM, _SHORTEST_BEAT_S, _LONGEST_BEAT_S = 0.02, 0.05, 0.2
_NEVER_BEGUN = Completion(
    text="",
    prompt_tokens=[],
    tokens=[],
    logprobs=[],
    finish_reason="cancelled",
    cached_tokens=0,
    first_token_s=0,
    decode_s=0,
)


class Reply(Response):
    """`state` is the app's."""

    def __init__(self, ask: Ask, form: type[Choice], state: State) -> None:
        super().__init__()
        state.models.resolve(ask.model)
        self.id = ask.request_id or form.id_prefix + uuid.uuid4().hex
        self._ask, self._form, self._state = ask, form, state
        self._top: dict[str, Any] = {  # of the reply, or of each of its chunks
            "id": self.id,
            "object": form.chunk_kind if ask.stream else form.kind,
            "created": int(time.time()),
            "model": ask.model or state.models.alias,
        }
        self._choices: list[Choice] = []
        self._generations: list[Generation] = []
        self._results: list[asyncio.Task[Completion]] = []
        self._tasks: list[asyncio.Task[Any]] = []
        # Timeouts with no time set, which `cancel` and `abort` bring forward to now.
        self._waiting: asyncio.Timeout | None = None
        self._life: asyncio.Timeout | None = None
        self._failure: ApiError | None = None

    def cancel(self) -> None:
        """End with what there is so far."""
        _expire(self._waiting)
        for generation in self._generations:
            generation.cancel()

    def abort(self, error: ApiError) -> None:
        """End at once, with this error."""
        self._failure = error
        _expire(self._life)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send, self.id)
        try:
            async with asyncio.timeout(None) as self._life:
                self._spawn(self._watch(scope, receive))
                ending = await (self._streamed(stream) if self._ask.stream else self._whole())
        except Exception as cause:
            error = self._failure or as_api_error(cause)
            scope.setdefault(OUTCOME, error.status)
            ending = event(error.body()) if stream.begun else error.response()
        finally:
            self._life = None
            self.cancel()
            while self._tasks:
                _drop(self._tasks.pop())
        if isinstance(ending, bytes):
            await stream.write(ending, last=True)
        else:
            ending.headers["x-request-id"] = self.id
            await ending(scope, receive, send)

    async def _watch(self, scope: Scope, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope[OUTCOME] = _CLIENT_LEFT
        self.cancel()

    async def _whole(self) -> Response:
        async with contextlib.AsyncExitStack() as held:
            await self._begin(held)
            results = await self._computed()
        steps: list[list[Step]] = [[] for _ in results]
        if self._ask.top_logprobs is not None:
            for kept, generation in zip(steps, self._generations, strict=False):
                async for batch in generation.steps():
                    kept += batch

        def respond() -> Response:
            entries = list(map(self._form.whole, self._choices, results, steps))
            return json_response(self._top | {"choices": entries} | self._totals(results))

        return await asyncio.to_thread(respond)

    async def _streamed(self, stream: EventStream) -> bytes:
        self._spawn(stream.keep_alive(self._state.settings.keep_alive))
        async with contextlib.AsyncExitStack() as held:
            await self._begin(held)
            writers = [self._spawn(self._write(stream, choice)) for choice in self._choices]
            with contextlib.suppress(Exception):  # its writer raises it, after the text before it
                await self._computed()
        await asyncio.gather(*writers)
        if not self._ask.include_usage:
            return DONE
        results = [result.result() for result in self._results]
        return event(self._top | {"choices": []} | self._totals(results)) + DONE

    async def _begin(self, held: contextlib.AsyncExitStack) -> None:
        """Wait for the model, and start every choice; or none, if it is cancelled first."""
        ask = self._ask
        held.enter_context(self._state.queue.place(self, ask.choices))
        waiting = asyncio.timeout(None)
        try:
            async with waiting as self._waiting:
                lease = await held.enter_async_context(self._state.models.use(ask.model))
                self._top["model"] = lease.alias
                if lease.fallback:
                    self._top["model_fallback"] = True
                self._choices = await asyncio.to_thread(self._form.all_of, ask, lease.ring)
        except TimeoutError:
            if not waiting.expired():
                raise
        finally:
            self._waiting = None
        if waiting.when() is not None:  # cancelled, perhaps too late to interrupt the wait
            self._choices = [self._form(index) for index in range(ask.choices)]
        else:
            for choice in self._choices:
                options = ask.options_for(choice.index % ask.n, lease.sampling)
                self._generations.append(lease.ring.stream(choice.prompt, **options))
        self._results = [self._spawn(self._result(choice)) for choice in self._choices]

    async def _result(self, choice: Choice) -> Completion:
        if not self._generations:
            return _NEVER_BEGUN
        done = await self._generations[choice.index].aresult()
        self._state.metrics.completed(self._top["model"], done)
        return done

    async def _computed(self) -> list[Completion]:
        try:
            return await asyncio.gather(*self._results)
        finally:
            self.cancel()  # if one has failed, the others are of no use

    async def _write(self, stream: EventStream, choice: Choice) -> None:
        result = self._results[choice.index]
        await stream.write(self._chunks(choice.opening()))
        if self._generations:
            async with contextlib.aclosing(self._generations[choice.index].steps()) as batches:
                async for steps in batches:
                    for first in range(0, len(steps), _STEPS_A_WRITE):
                        some = steps[first : first + _STEPS_A_WRITE]
                        if data := self._chunks(one for step in some for one in choice.push(step)):
                            await stream.write(data)
                    await asyncio.wait([result], timeout=_until_beat(self._state.queue.open))
        done = await result
        closing = choice.closing(done.finish_reason)
        await stream.write(self._chunks(closing, expert_mode=done.expert_mode))

    def _chunks(self, entries: Iterable[Entry], **more: object) -> bytes:
        if self._ask.include_usage:
            more["usage"] = None
        return b"".join(event({**self._top, "choices": [entry], **more}) for entry in entries)

    def _totals(self, results: list[Completion]) -> dict[str, Any]:
        modes = {done.expert_mode for done in results}
        mode = modes.pop() if len(modes) == 1 else SOLO  # as for one that fell back half way
        return {"usage": usage(self._ask, results), "expert_mode": mode}

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]


def _until_beat(streams: int) -> float:
    beat = min(max(streams * _BEAT_S_A_STREAM, _SHORTEST_BEAT_S), _LONGEST_BEAT_S)
    return -time.monotonic() % beat


def _expire(timeout: asyncio.Timeout | None) -> None:
    if timeout and timeout.when() is None:
        timeout.reschedule(asyncio.get_running_loop().time())


def _drop(task: asyncio.Task[Any]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # or asyncio would log it as never seen
