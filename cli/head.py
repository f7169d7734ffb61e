"""What pipeline-run does as rank 0: answer a prompt, chat, or measure perplexity."""

import argparse
import contextlib
import json
import logging
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import Completion, ContextParams, Conversation, Generation, SamplingParams
from pipeline.engine.api.engine import Engine, before_next_turn, can_rewind, save_with
from pipeline.engine.sessions import Messages, check_target, read_header
from pipeline.errors import InputError, PipelineError, RingError
from pipeline.options import path, pick
from pipeline.system.processes import interrupt_self

from .flags import given
from .program import Stopped
from .task import TaskParams
from .text_files import read_text, show

log = logging.getLogger("pipeline")


class SessionFile:
    """The file of --session, which a run's state comes from, if it can, and goes back to.

    Making one refuses a file that the run could not safely replace.
    """

    def __init__(self, name: str, is_chat: bool) -> None:
        self._path = Path(path(name))
        self._exists = check_target(self._path)
        self.messages = read_header(self._path).messages if self._exists else []
        if self.messages and not is_chat:
            raise InputError(f"the session {name} holds a chat, which only --chat can go on with")

    def restore(self, conversation: Conversation) -> None:
        if self._exists:
            try:
                tokens = conversation.restore(self._path)
            except InputError as error:
                log.warning("%s. The prompt is computed afresh.", str(error).removesuffix("."))
            else:
                log.info("restored %d tokens from %s", tokens, self._path)

    def save(self, conversation: Conversation, prompt: list[int]) -> None:
        """With the reply, unless the model could not then go back to the prompt."""
        if not can_rewind(conversation, len(prompt) - 1):
            conversation.generate(prompt, max_tokens=1)
        log.info("saved %d tokens in %s", conversation.save(self._path), self._path)

    def save_chat(self, conversation: Conversation, messages: Messages) -> None:
        try:
            try:
                conversation.generate(before_next_turn(messages), max_tokens=1)
            except InputError as error:
                log.debug("no further turn fits, so the state is saved as it is: %s", error)
            save_with(conversation, self._path, messages)
        except PipelineError as error:
            _warn_or_raise(error, "the chat is kept, and the next turn tries again")


def run_head(flags: argparse.Namespace, params: ContextParams, sampling: SamplingParams) -> None:
    task = TaskParams.of(**given(flags, TaskParams))
    text = (task.prompt or "") if task.file is None else read_text(task.file)
    system = [] if task.system is None else [{"role": "system", "content": task.system}]
    session = None if task.session is None else SessionFile(task.session, task.chat)
    chosen = pick(sampling.as_options(), given(flags, SamplingParams))  # the rest is the model's
    with contextlib.closing(Engine(params)) as engine:
        if task.chat:
            _chat(engine, system, chosen, session)
        elif task.perplexity:
            _perplexity(engine, text, task.json)
        else:
            prompt = [*system, {"role": "user", "content": text}] if system else text
            options = chosen | {"raw": task.raw}
            if session:
                engine.tokenize(prompt, raw=task.raw)  # to refuse a bad one before ranks start
                session.restore(conversation := engine.conversation())
                done = _answer(engine, conversation.stream(prompt, **options), sampling, task.json)
                session.save(conversation, done.prompt_tokens)
            else:
                _answer(engine, engine.stream(prompt, **options), sampling, task.json)


def _answer(
    engine: Engine, generation: Generation, sampling: SamplingParams, as_json: bool
) -> Completion:
    if not as_json:
        try:
            for piece in generation:
                show(piece)
        finally:
            show("\n")
    done = generation.result()
    length = len(done.prompt_tokens) + len(done.tokens)
    if length >= engine.context and done.finish_reason != "stop":
        log.warning("the context of %d tokens is full; a larger -c would go on", engine.context)
    elif done.finish_reason == "length" and len(done.tokens) != sampling.max_tokens:
        log.warning(
            "the memory for state is full at %d tokens; raise --state-memory or --max-memory, or "
            "plan for more with -c",
            length,
        )
    timings = {
        "load_s": engine.load_s,
        "prefill_tokens_per_s": done.prefill_tokens_per_s,
        "decode_tokens_per_s": done.decode_tokens_per_s,
    }
    if as_json:
        names = ("text", "prompt_tokens", "tokens", "logprobs", "finish_reason", "expert_mode")
        drafts = ("drafted_tokens", "accepted_tokens", "cancelled_tokens")
        fields = {name: getattr(done, name) for name in (*names, "cached_tokens", *drafts)}
        _print_json(engine, fields | {"timings": timings})
    else:
        log.info("load %.1f s, prefill %.1f tokens/s, decode %.1f tokens/s", *timings.values())
    return done


def _perplexity(engine: Engine, text: str, as_json: bool) -> None:
    def progress(done: int, windows: int) -> None:
        if sys.stderr.isatty():
            end = "\r" if done < windows else "\n"
            print(f"window {done} of {windows}", end=end, file=sys.stderr)
        elif done % max(windows // 10, 1) == 0:
            log.info("window %d of %d", done, windows)

    result = engine.perplexity(text, progress)
    if as_json:
        _print_json(engine, asdict(result))
    else:
        print(
            f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} over "
            f"{result.scored_tokens} tokens in {result.windows} windows of {result.window}"
        )


def _print_json(engine: Engine, result: dict[str, Any]) -> None:
    ranks = [asdict(rank) for rank in engine.ranks()]
    print(json.dumps(result | {"recoveries": engine.status().recoveries, "ranks": ranks}))


def _chat(
    engine: Engine, system: Messages, sampling: dict[str, Any], session: SessionFile | None
) -> None:
    """A conversation in the terminal, one line a turn."""
    engine.tokenize([*system, {"role": "user", "content": ""}])  # fails now without a template
    with engine, engine.conversation() as conversation:
        messages = system
        if session:
            session.restore(conversation)
            if saved := session.messages:
                log.info("going on with a chat of %d messages", len(saved))
            # A --system takes the place of the one that was saved.
            messages = system + [one for one in saved if not (system and one["role"] == "system")]
        for line in _lines(engine):
            if line == "/clear":
                messages = system
                continue
            try:
                asked = [*messages, {"role": "user", "content": line}]
                messages = _turn(conversation, asked, sampling)
            except InputError as error:
                _warn_or_raise(error, "/clear starts a new chat")
            except RingError as error:
                if not sys.stdin.isatty() or engine.start().ended.done():
                    raise
                _warn_or_raise(error, "the chat is kept, so you can ask again")
            else:
                if session:
                    session.save_chat(conversation, messages)


def _warn_or_raise(error: PipelineError, advice: str) -> None:
    """A chat goes on after an error only if someone is at the terminal."""
    if not sys.stdin.isatty():
        raise error
    log.warning("%s (%s)", error, advice)


def _turn(conversation: Conversation, messages: Messages, sampling: dict[str, Any]) -> Messages:
    reply = conversation.stream(messages, **sampling)
    for piece in reply:
        show(piece)
    show("\n")
    done = reply.result()
    log.debug("%d of %d prompt tokens were cached", done.cached_tokens, len(done.prompt_tokens))
    if done.finish_reason == "length" and sampling.get("max_tokens") != len(done.tokens):
        log.warning("a full context or memory cut the reply short (/clear starts a new chat)")
    return [*messages, {"role": "assistant", "content": done.text}]


def _lines(engine: Engine) -> Iterator[str]:
    """What the user types. A rank that is lost meanwhile interrupts the wait for it."""
    waiting, failures = threading.Event(), []

    def interrupt_on_failure() -> None:
        try:
            engine.wait()
        except PipelineError as error:
            failures.append(error)
            waiting.wait()
            interrupt_self()  # so that readline restores the terminal

    threading.Thread(target=interrupt_on_failure, daemon=True).start()
    terminal = sys.stdin.isatty()
    if terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        log.info("/clear starts again; /exit or Ctrl-D ends")
    while True:
        try:
            waiting.set()
            line = input("> " if terminal and sys.stdout.isatty() else "").strip()
            waiting.clear()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise InputError("standard input is not UTF-8") from None
        except Stopped:
            if failures:
                raise failures[0] from None
            raise
        if line == "/exit":
            return
        if line:
            yield line
