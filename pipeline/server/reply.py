"""The reply to one request for text, from its place in the queue to its last byte.

A reply holds its place and its model only while it computes. Writing goes on beside that, at the
client's pace, so a slow reader keeps only its claim on memory, which it loses if others need that.
"""

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline.engine.api.engine import Engine
from pipeline.engine.api.generation import Generation
from pipeline.engine.output.sampling import draw_seed
from pipeline.engine.output.tasks import Completion, Step
from pipeline.options import pick
from pipeline.params import SamplingParams
from pipeline.params.ring import SOLO
from pipeline.system.cache import key_for

from .admission import CLAIM, Claim
from .choices import ChatChoice, Choice, Entry, TextChoice
from .connections import drop_connection
from .guard import OUTCOME, REMARK, USER, refusal
from .image_links import fetch_images
from .models import Lease
from .protocol import ChatRequest, TextRequest
from .protocol.images import image_parts
from .responses import ApiError, EventStream, as_api_error, long_json_response
from .translation import Translation

Result = TypeVar("Result")

_CLIENT_LEFT = 499
_STEPS_A_WRITE = 64
# Waking the event loop for every token of every stream would take the GIL and a core from the
# engine. So fast streams write together, on a common beat, which slows as they grow in number.
_BEAT_S_A_STREAM, _SHORTEST_BEAT_S, _LONGEST_BEAT_S = 0.02, 0.05, 0.2
# The memory of a choice; of a prompt's token, and of each choice's copies of it; of a reply's token
# as it is kept and written, and of each of its alternatives.
_CHOICE_BYTES, _PROMPT_TOKEN_BYTES, _COPY_BYTES = 1 << 14, 48, 24
_STEP_BYTES, _ALTERNATIVE_BYTES = 400, 16
_CLAIM_EVERY_S = 0.5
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
    """The response to a completion request, streamed or whole, as `api` writes it."""

    def __init__(self, http: Request, api: Translation) -> None:
        super().__init__()
        request, state = api.request, http.app.state
        choice_type: type[Choice] = TextChoice
        if isinstance(request, ChatRequest):
            choice_type = ChatChoice
        self.id = request.request_id or (api.id_prefix or choice_type.id_prefix) + uuid.uuid4().hex
        self.user, self._scope, self._api = http.scope[USER], http.scope, api
        self._request, self._choice_type, self._state = request, choice_type, state
        self._claim: Claim
        self._header: dict[str, Any] = {  # of the reply, or of each of its chunks
            "id": self.id,
            "object": choice_type.chunk_kind if request.stream else choice_type.kind,
            "created": int(time.time()),
            "model": request.model or state.models.alias,
        }
        api.header = self._header
        self._choices: list[Choice] = []
        self._received = request.resume.chunks if request.resume else 0  # which the client has
        self._generations: list[Generation] = []
        self._results: list[asyncio.Task[Completion]] = []
        self._tasks: list[asyncio.Task[Any]] = []
        # Timeouts with no time set, which `cancel` and `abort` bring forward to now.
        self._waiting: asyncio.Timeout | None = None
        self._lifetime: asyncio.Timeout | None = None
        self._failure: ApiError | None = None

    def cancel(self) -> None:
        """End with what there is so far."""
        _expire(self._waiting)
        for generation in self._generations:
            generation.cancel()

    def abort(self, error: ApiError) -> None:
        """End at once, with this error."""
        self._failure = error
        _expire(self._lifetime)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, self._claim = EventStream(send, self.id, self._api.media_type), scope[CLAIM]
        self._claim.abort = partial(self._evict, scope)
        try:
            async with asyncio.timeout(None) as self._lifetime:
                self._spawn(self._watch(scope, receive))
                ending = await (self._streamed(stream) if self._request.stream else self._whole())
        except Exception as cause:
            error = self._failure or as_api_error(cause)
            scope.setdefault(OUTCOME, error.status)
            self._claim.need("reply", 0)
            ending = refusal(scope, error)
            ending = self._api.failure(error) if stream.begun else ending
        finally:
            self._lifetime = None
            self.cancel()
            while self._tasks:
                _drop(self._tasks.pop())
            self._generations, self._results, self._choices = [], [], []
            self._failure = None  # whose traceback refers to this
        if isinstance(ending, bytes):
            await stream.write(ending, last=True)
        else:
            ending.headers["x-request-id"] = self.id
            await ending(scope, receive, send)

    def _evict(self, scope: Scope, error: ApiError) -> None:
        if self._lifetime:
            self.abort(error)
        else:  # it is being written, so it is too late for an error
            drop_connection(scope)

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
        if self._request.alternatives is not None:
            for kept, generation in zip(steps, self._generations, strict=False):
                async for batch in generation.steps():
                    kept += batch

        def respond() -> Response:
            for choice, done in zip(self._choices, results, strict=True):
                choice.token_ids = done.tokens if self._request.return_token_ids else None
            entries = list(map(self._choice_type.whole, self._choices, results, steps))
            self._api.begin(self._choices[0])
            return long_json_response(self._api.whole(entries, results, self._totals(results)))

        return await self._claim.compute(respond)

    async def _streamed(self, stream: EventStream) -> bytes:
        self._spawn(stream.keep_alive(self._state.settings.keep_alive, self._api.keep_alive))
        async with contextlib.AsyncExitStack() as held:
            await self._begin(held)
            writers = [self._spawn(self._write(stream, choice)) for choice in self._choices]
            with contextlib.suppress(Exception):  # its writer raises it, after the text before it
                await self._computed()
        await asyncio.gather(*writers)
        results = [result.result() for result in self._results]
        return self._api.end(results, self._totals(results))

    async def _begin(self, held: contextlib.AsyncExitStack) -> None:
        """Wait for the model, and start every choice; or none, if it is cancelled first."""
        request = self._request
        held.enter_context(self._state.queue.place(self, request.choices))
        waiting = asyncio.timeout(None)
        try:
            async with waiting as self._waiting:
                if isinstance(request, ChatRequest):
                    await fetch_images(self._scope, request)
                lease = await held.enter_async_context(self._state.models.use(request.model))
                self._header["model"] = lease.alias
                if lease.fallback:
                    self._header["model_fallback"] = True
                if isinstance(request, ChatRequest):
                    request.default_system(self._state.models.system)
                self._choices = await self._prepare(lease.engine)
                await self._start(lease)
        except TimeoutError:
            if not waiting.expired():
                raise
        finally:
            self._waiting = None
        if waiting.when() is not None:  # cancelled, perhaps too late to interrupt the wait
            self._generations = []
            self._choices = [self._choice_type(index) for index in range(request.choices)]
        self._results = [self._spawn(self._result(choice)) for choice in self._choices]

    async def _prepare(self, engine: Engine) -> list[Choice]:
        """Make the choices, and claim their memory."""
        request, claim = self._request, self._claim
        # One prompt's tokens are bounded by the context, and few are tokenised at a time.
        most = min(claim.body_bytes, (request.choices // request.n - 1) * engine.context)
        claim.need("prompts", most * _PROMPT_TOKEN_BYTES)
        make = partial(self._choice_type.all_of, request, engine)
        has_tools = isinstance(request, ChatRequest) and bool(request.tools)
        choices = await claim.compute(make, has_tools or request.has_schema)
        prompts = [choice.prompt for choice in choices]
        tokens = sum(len(prompt.tokens) for prompt in prompts)
        claim.need("prompts", tokens // request.n * _PROMPT_TOKEN_BYTES)
        each = _CHOICE_BYTES + _ALTERNATIVE_BYTES * len(request.logit_bias)
        echoes = request.n if isinstance(request, TextRequest) and request.echo else 0
        copies = tokens * _COPY_BYTES + echoes * claim.body_bytes
        claim.need("choices", len(choices) * each + copies)
        claim.need("schema", sum(prompt.grammar.size for prompt in prompts if prompt.grammar))
        return choices

    async def _start(self, lease: Lease) -> None:
        request, defaults = self._request, lease.engine.sampling_defaults | lease.sampling
        samples = request.n  # with a seed that is given, each prompt's choices have the same ones
        if request.options_for(0, defaults).get("seed", -1) == -1:
            request.seed, samples = draw_seed(), request.choices
        self._header["seed"] = (first := request.options_for(0, defaults))["seed"]
        if request.return_token_ids or request.resume:
            self._sign(lease.engine, first)
        for choice in self._choices:
            choice.token_ids = [] if request.return_token_ids else None
            if choice.index:
                await asyncio.sleep(0)  # checking a long logit_bias 128 times takes a while
            if self._waiting and self._waiting.when() is not None:  # it has been cancelled
                return
            options = request.options_for(choice.index % samples, defaults)
            whose = {"group": self.user + self.id, "user": self.user}
            add = partial(lease.engine.add_request, choice.prompt, False, options, None, **whose)
            if (
                request.resume
            ):  # its tokens pass the grammar and the detokenizer, which takes a while
                options["resume"] = request.resume.token_ids
                self._generations.append(await _unless_left(self._claim.compute(add, True)))
            else:
                self._generations.append(add())

    def _sign(self, engine: Engine, options: dict[str, Any]) -> None:
        """Give the reply a digest of what decides its text, and hold a resumed one to that."""
        params, resume = engine.params, self._request.resume
        model = engine.config, params.quant, params.cache_type
        sampling = SamplingParams.of(**pick(options, SamplingParams.options()))
        prompt = self._choices[0].prompt
        # By their bytes, since an image's own digest covers this machine's copy of the tower.
        images = (
            [run.image.data for run in prompt.images.runs if not run.row] if prompt.images else []
        )
        hashes = [hashlib.sha256(data).hexdigest() for data in images]
        digest = key_for(model, sampling, list(prompt.tokens), *hashes)[:16]
        self._header["fingerprint"] = digest
        if resume and resume.fingerprint not in ("", digest):
            message = (
                "the reply began with another model, prompt or sampling than it would have here"
            )
            raise ApiError(409, message, "cannot_resume", "resume")

    def _unseen(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """A reply's entries depend only on its tokens, so a resumed one makes the same ones."""
        for entry in entries:
            if self._received:
                self._received -= 1
            else:
                yield entry

    async def _keep_claiming(self) -> None:
        while True:
            await asyncio.sleep(-time.monotonic() % _CLAIM_EVERY_S)  # all replies wake together
            self._claim_steps()

    def _claim_steps(self) -> None:
        each = _STEP_BYTES + _ALTERNATIVE_BYTES * (self._request.alternatives or 0)
        self._claim.grow("reply", each * sum(one.step_count for one in self._generations))

    async def _result(self, choice: Choice) -> Completion:
        if not self._generations:
            return _NEVER_BEGUN
        done = await self._generations[choice.index].aresult()
        self._state.metrics.completed(self._header["model"], done)
        return done

    async def _computed(self) -> list[Completion]:
        claiming = self._spawn(self._keep_claiming())
        try:
            return await asyncio.gather(*self._results)
        finally:
            claiming.cancel()
            self._claim_steps()
            self.cancel()  # if one has failed, the others are of no use

    async def _write(self, stream: EventStream, choice: Choice) -> None:
        result = self._results[choice.index]
        await stream.write(self._api.begin(choice))  # and the headers, which name the request
        if self._generations:
            async with contextlib.aclosing(self._generations[choice.index].steps()) as batches:
                async for steps in batches:
                    for first in range(0, len(steps), _STEPS_A_WRITE):
                        some = steps[first : first + _STEPS_A_WRITE]
                        entries = (one for step in some for one in choice.push(step))
                        if data := self._api.chunks(self._unseen(entries)):
                            await stream.write(data)
                    await asyncio.wait([result], timeout=_until_beat(self._state.queue.open))
        done = await result
        closing = self._unseen(choice.closing(done.finish_reason))
        await stream.write(self._api.chunks(closing, expert_mode=done.expert_mode))

    def _totals(self, results: list[Completion]) -> dict[str, Any]:
        modes = {done.expert_mode for done in results}
        mode = modes.pop() if len(modes) == 1 else SOLO  # as for one that fell back half way
        firsts = results[:: self._request.n]  # a prompt counts once, however many choices it has
        read = sum(len(done.prompt_tokens) for done in firsts)
        written = sum(len(done.tokens) for done in results)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }
        cached, speed = sum(done.cached_tokens for done in firsts), results[0].decode_tokens_per_s
        self._scope[REMARK] = (
            f"{read} tokens in, {cached} cached, {written} out, the first after "
            f"{results[0].first_token_s:.2f} s, then {speed:.1f} a second"
        )
        timings = {"first_token_s": results[0].first_token_s, "decode_tokens_per_s": speed}
        return {"usage": usage, "expert_mode": mode, "timings": timings}

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]


async def with_tokenizer(
    http: Request, model: str | None, work: Callable[[Engine], Result], not_text: int = 0
) -> Result:
    """Do work on a body that has been read, off the event loop, once that model is loaded.

    So many of its bytes are `not_text`, and so become no tokens.
    """
    claim: Claim = http.scope[CLAIM]
    claim.need("tokens", max(claim.body_bytes - not_text, 0) * _PROMPT_TOKEN_BYTES)
    async with http.app.state.models.use(model) as lease:
        return await claim.compute(partial(work, lease.engine))


def image_bytes(request: ChatRequest) -> int:
    """What its images take in base64."""
    return sum(len(part["image"]) for part in image_parts(request.messages)) * 4 // 3


async def _unless_left(making: Awaitable[Generation]) -> Generation:
    """If the wait is cancelled, so is the request, once the thread has made it."""
    made = asyncio.ensure_future(making)
    try:
        return await asyncio.shield(made)
    except asyncio.CancelledError:
        made.add_done_callback(lambda _: None if made.exception() else made.result().cancel())
        raise


def _until_beat(streams: int) -> float:
    beat = min(max(streams * _BEAT_S_A_STREAM, _SHORTEST_BEAT_S), _LONGEST_BEAT_S)
    return -time.monotonic() % beat


def _expire(timeout: asyncio.Timeout | None) -> None:
    if timeout and timeout.when() is None:
        timeout.reschedule(asyncio.get_running_loop().time())


def _drop(task: asyncio.Task[Any]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # or asyncio would log it as never seen
