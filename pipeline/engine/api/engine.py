"""The engine as the server, the benches and the command line hold it. Ring is its public face."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.experts.peers import applied_mode
from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.launch.local import LocalWorkers
from pipeline.cluster.plan import Planner
from pipeline.cluster.protocol import RankReport
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.comm.dump import check_folder
from pipeline.engine.core import EngineCore
from pipeline.engine.image_feed import ImageEncoder, find_vision
from pipeline.engine.image_sources import with_images
from pipeline.engine.kv_cache.transfers import StateLostError
from pipeline.engine.lifecycle.monitor import Monitor
from pipeline.engine.lifecycle.recovery import RingStatus
from pipeline.engine.output.sampling import LogitOptions
from pipeline.engine.output.tasks import Completion, Generating, Prepared, Scoring
from pipeline.engine.prompts import Prompt, Prompts
from pipeline.engine.request import Pin, Request
from pipeline.engine.sessions import TRIES, Messages, OutdatedError, check_target
from pipeline.engine.speculative.drafters import open_drafter
from pipeline.errors import InputError, RingError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.encoder.pooler import only_embeds
from pipeline.model.lora.fit import open_model
from pipeline.model.sampling_defaults import sampling_defaults
from pipeline.model.tokenizer import load_tokenizer
from pipeline.options import path as as_path
from pipeline.params import ContextParams, SamplingParams
from pipeline.params.ring import SOLO
from pipeline.placement import check_ranks
from pipeline.progress import Progress
from pipeline.trace.tracer import check_path

from . import perplexity
from .generation import Generation

log = logging.getLogger(__name__)


class Conversation:
    """A series of turns. It pins their state, so that each computes only what its prompt adds."""

    def __init__(self, engine: "Engine", user: str = "") -> None:
        self._engine, self._user = engine, user
        self._pin = Pin()
        self._last: Generation | None = None
        self._core: EngineCore | None = None  # while the ranks may hold something of it
        self._text: Prepared | None = None  # from which its state can be computed again

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Generation:
        """As Ring.stream, with the whole conversation so far as the prompt.

        A turn that is still running is cancelled.
        """
        if self._last:
            self._last.cancel()
        self._last = last = self._engine.add_request(prompt, raw, sampling, self, user=self._user)
        request = last._task.request
        self._core, self._text = last._core, Prepared(request.tokens, False, images=request.images)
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
        file, core = Path(as_path(path)), self._engine.start()
        try:
            with Progress(f"restoring {file.name}"):
                pin, header = core.sessions.restore(file, core.expert_mode == SOLO, self._user)
        except OutdatedError as error:
            log.warning("%s, so the state of its tokens is computed again", error)
            return len(self.generate(error.tokens, max_tokens=1).prompt_tokens)
        self.close()
        self._pin, self._core = pin, core
        self._text = None if header.images else Prepared(header.tokens, False)  # it has no pixels
        return len(header.tokens)

    def close(self) -> None:
        """Free its cache on every rank. A later turn starts afresh."""
        if self._last:
            self._last.cancel()
        if self._core:
            self._core.unpin(self._pin)
        self._last = self._core = self._text = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Engine:
    """A model on a ring, with this process as its head. It turns prompts into requests.

    Making one checks the options and the model, and starts no rank. `start`, `with` or the first
    request does that. Any number of threads may use it at once. Ring documents the methods that
    the two share.
    """

    def __init__(
        self,
        params: ContextParams,
        *,
        checkpoint: Checkpoint | None = None,
        preset_info: PresetInfo | None = None,
        runner: ModelRunner | None = None,
        shows_start: bool = False,
    ) -> None:
        """`checkpoint` is a model that is open already, such as one that has no files.

        `preset_info` makes this a server's engine, which keeps prefixes unless it is told not to.
        `runner` has the layers that a standby held as a worker. With `shows_start`, the log gets
        the first ring's layout and its predicted speed, for which the machines are timed.
        """
        self._preset_info, self._is_server = preset_info or PresetInfo(), preset_info is not None
        if self._is_server:
            params = replace(params, prefix_cache=params.prefix_cache or "on")
        self.params = params
        self._runner, self._shows_start = runner, shows_start
        if params.is_worker:
            worker = f"rank {params.rank}" if params.rank else "a worker"
            raise InputError(f"a Ring is rank 0; start {worker} with pipeline-run")
        if params.trace:
            check_path(params.trace, params.model)
        if (
            params.dump_folder
            and params.stages == 1
            and not (params.discover or params.dump_layers)
        ):
            log.warning("--dump-folder stays empty, since a ring of one rank or group has no links")
        if params.dump_folder:
            check_folder(params.dump_folder)
        self.checkpoint = checkpoint or open_model(params)
        self.config = config = self.checkpoint.config
        if not params.optimize:  # which may leave ranks out
            check_ranks(config.layers, params.stages, config.illegal_cuts)
        place_experts(params, config)  # and a bad pattern
        params.dumped_layers(config.layers, config.illegal_cuts)  # and a layer that it lacks
        self.context = config.context_under(params.context)
        self.tokenizer = load_tokenizer(self.checkpoint)
        self.sampling_defaults = sampling_defaults(self.checkpoint)
        vision = find_vision(self.checkpoint, params)
        self.prompts = Prompts(self.tokenizer, config.vocabulary, self.context, vision)
        self._encoder = None if isinstance(vision, str) else ImageEncoder(vision, config, params)
        if self._is_server and params.max_memory:
            self.prompts.grammars.limit_cursors(params.request_memory // params.parallel)
        self._drafter = open_drafter(params, self.checkpoint, self.tokenizer, self.context)
        self.only_embeds = only_embeds(self.checkpoint)
        self.load_s = 0.0
        self._core: EngineCore | None = None
        self._starting = threading.Lock()
        self._parts = ExitStack()
        self._close = weakref.finalize(self, self._parts.close)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> EngineCore:
        """Have the ranks meet and load, unless they have. A failure closes the engine."""
        with self._starting:
            try:
                if self._core and self.load_s:
                    return self._core
                with Progress("starting", is_outer=True):
                    return self._start_core()
            except BaseException:
                self.close()
                raise

    def close(self, unload: bool = False) -> None:
        """With `unload`, the workers free their layers, which they otherwise keep."""
        if unload and self._core:
            self._core.unloads = True
        self._close()

    def wait(self) -> None:
        if error := self.start().ended.result():
            raise error

    @property
    def sees(self) -> bool:
        return self._encoder is not None and not self._encoder.refusal

    def tokenize(self, prompt: Prompt, *, raw: bool = False, images: Any = None) -> list[int]:
        return list(self.prompts.prepare(with_images(prompt, images, raw), raw).tokens)

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Generation:
        return self.add_request(prompt, raw, sampling)

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        return self.stream(prompt, raw=raw, **sampling).result()

    def conversation(self) -> Conversation:
        return Conversation(self)

    def perplexity(self, text: str, progress: Callable[[int, int], None]) -> perplexity.Perplexity:
        window = perplexity.window_size(self.params.context, self.context)
        tokens = self.tokenizer.encode(text)
        perplexity.count_windows(len(tokens), window)  # refused before any rank is started
        return perplexity.measure(self.start(), tokens, window, self.tokenizer.bos, progress)

    def score(self, prompt: Prompt) -> list[float]:
        prepared = self.prompts.prepare(prompt, isinstance(prompt, str))
        if len(prepared.tokens) < 2:
            return []
        core, task = self.start(), Scoring(list(prepared.tokens), 0)
        task.request.images = prepared.images
        core.submit(task)
        try:
            return task.outcome.result()
        finally:
            core.cancel(task)

    def ranks(self) -> list[RankReport]:
        return self.start().reports()

    @property
    def monitor(self) -> Monitor | None:
        """None until the engine has begun to start."""
        return self._core.monitor if self._core else None

    def status(self) -> RingStatus:
        """For any thread, at any time. It never waits, and starts nothing."""
        if self._core:
            return self._core.status()
        state = "loading" if self._close.alive else "closed"
        return RingStatus(state=state, reason="", recoveries=0, members=())

    def add_request(
        self,
        prompt: Prompt,
        raw: bool,
        sampling: dict[str, Any],
        owner: Conversation | None = None,
        group: str = "",
        user: str = "",
    ) -> Generation:
        """Start a request, as a turn of `owner` if there is one.

        The choices of one client's request share a `group`, so that they hold up no other client.
        """
        prompt = with_images(prompt, sampling.pop("images", None), raw)
        if self.only_embeds:
            raise InputError(f"{self.checkpoint.name} only makes embeddings, and writes no text")
        mode = sampling.pop("expert_mode", None)
        mode = None if mode is None else self.params.checked_mode(mode)
        logit_options = LogitOptions.taken_from(sampling, self.config.vocabulary)
        logit_options = replace(logit_options, lists_top=not self._is_server)
        schema = sampling.pop("json_schema", None)
        resumed = self.prompts.checked_ids(sampling.pop("resume", None) or ())
        params = SamplingParams.of(**self.sampling_defaults | sampling)
        prepared = self.prompts.prepare(prompt, raw, schema)
        tokens = list(prepared.tokens)
        core, applied = self.start(), partial(applied_mode, self.params)
        pin, solo = owner._pin if owner else None, (mode or core.expert_mode) == SOLO
        first_wanted = 0 if logit_options.scores_prompt else len(tokens) - 1
        request = Request(tokens, first_wanted, pin, solo, group, user, prepared.images)
        context = core.cache_setup.context_for(request)
        rules = prepared, params, logit_options, self.tokenizer, context
        task = partial(Generating, request, *rules, applied, resumed=resumed)
        return Generation(core, task, owner or self)

    def _start_core(self) -> EngineCore:
        self._refuse_if_closed()
        began, params, checkpoint = time.monotonic(), self.params, self.checkpoint
        workers = None
        if params.local and params.local > 1:
            # Every shard is needed on this machine, so one process fetches them, with one bar.
            checkpoint.fetch(checkpoint.layer_tensors(range(checkpoint.config.layers)))
            workers = LocalWorkers(params)
            params = workers.head_params
        idle_rss = self._runner.idle_rss if self._runner else None
        runner = self._runner or ModelRunner(params)
        planner = Planner(self.params, checkpoint, params.named_workers, idle_rss=idle_rss)
        if succession := self._preset_info.succession:
            planner.inherit(succession.profile, succession.own)
        self._refuse_if_closed()
        exits = self._parts.enter_context(workers).exits if workers else dict
        self._core = core = EngineCore(
            params,
            checkpoint,
            planner,
            runner,
            exits,
            self._preset_info,
            self.tokenizer.end_tokens,
            self._drafter,
            self._is_server,
            self._shows_start,
            self._encoder,
        )
        self._parts.callback(core.close)
        self._refuse_if_closed()
        core.wait_until_ready()
        self.load_s = time.monotonic() - began
        return core

    def _refuse_if_closed(self) -> None:
        if not self._close.alive:
            self._parts.close()
            raise RingError("the ring is closed")


def save_with(conversation: Conversation, path: Path, messages: Messages) -> int:
    """Save a conversation with a chat's messages. Evicted or lost state is computed again."""
    check_target(path)
    if conversation._last:
        wait([conversation._last._outcome])
    if text := conversation._text:
        text = replace(text, tokens=text.tokens[:-1] or text.tokens)
    for left in reversed(range(TRIES)):
        if not (core := conversation._core):
            raise InputError(
                "the conversation has nothing to save: it has had no turn, or is closed"
            )
        try:
            with Progress(f"saving {path.name}"):
                return core.sessions.save(conversation._pin, path, messages)
        except StateLostError:
            if not text and conversation._core:
                raise RingError(
                    f"the state for {path.name} was lost before it could be saved. It was restored "
                    "with images, so only its next turn can compute it again"
                ) from None
            if left and text and conversation._core:
                conversation.generate(text, max_tokens=1)
    raise RingError(
        f"the state for {path.name} was lost {TRIES} times before it could be saved, since memory "
        "is short or the ring keeps changing"
    )


def can_rewind(conversation: Conversation, position: int) -> bool:
    """Between turns: whether the state, if it were saved, could go on from that position."""
    return conversation._engine.start().sessions.can_rewind(conversation._pin, position)


def restore_for_all(engine: Engine, path: Path, user: str = "") -> int:
    """Put a session in the prefix cache, unpinned. Returns how many tokens a prompt can reuse."""
    with Conversation(engine, user) as conversation:
        conversation.restore(path)
        return engine.start().sessions.unpin(conversation._pin)


def before_next_turn(messages: Any) -> Any:
    """Messages that a template writes as it will once the user has answered.

    Many leave out a reply's thinking from then on, and saved state cannot always go back so far.
    """
    last = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last, dict) and last.get("role") == "assistant" and not last.get("tool_calls"):
        return [*messages, {"role": "user", "content": ""}]
    return messages
