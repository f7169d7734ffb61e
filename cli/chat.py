"""The chat in the terminal: its turns, and its commands."""

import contextlib
import json
import logging
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline import Completion, ContextParams, Conversation, SamplingParams
from pipeline.engine.api.engine import Engine
from pipeline.engine.image_sources import image_bytes
from pipeline.engine.lifecycle.monitor import summary
from pipeline.engine.prompts import PromptTooLongError
from pipeline.engine.sessions import Messages
from pipeline.errors import InputError, PipelineError
from pipeline.options import Setting, options_of, read_settings
from pipeline.system.processes import interrupt_self

from .program import Stopped
from .running import publish
from .session_file import SessionFile
from .status import machine_rows
from .tables import aligned
from .terminal import Terminal
from .text_files import show

log = logging.getLogger("pipeline")

_HELP = '''\
/system [TEXT]     show or set the system message; /system - removes it
/set [NAME VALUE]  show or set sampling, as in /set temp 0.2; the value - is the default
/model [MODEL]     list the pulled models, or go on with another one
/image FILE        send an image with the next message; /image - takes them back
/stats             the last reply's speed, the context, and the machines
/clear             start a new chat
/exit              end, as Ctrl-D does
"""                begins and ends a message of several lines
Ctrl-C stops a reply, and keeps what it has said.'''
_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
_REPLY_SHARE = 8  # a reply begins with at least this part of the context free, if turns can go


class Chat:
    """One conversation, which outlives a stopped reply, an error and a change of model."""

    def __init__(
        self,
        params: ContextParams,
        system: str | None,
        sampling: dict[str, Any],
        session: SessionFile | None,
        images: list[bytes],
    ) -> None:
        self._images = images  # for the next message
        self._system, self._sampling, self._session = system, sampling, session
        self._turns: Messages = []
        self._last: Completion | None = None
        self._terminal, self._is_waiting = Terminal(), threading.Event()
        self._failure: PipelineError | None = None
        self._engine = _opened(params)
        self._check_images(images)
        self._conversation: Conversation
        self._commands: dict[str, Callable[[str], None]] = {
            "help": self._help,
            "?": self._help,
            "system": self._set_system,
            "set": self._set,
            "model": self._model,
            "image": self._attach,
            "stats": self._stats,
            "clear": self._clear,
        }

    def run(self) -> None:
        publish(lambda: summary(self._engine.status(), self._engine.checkpoint.name))
        try:
            self._start()
            self._restore()
            if self._terminal.is_interactive:
                log.info("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D ends.")
            while (line := self._next_line()) is not None:
                self._take(line)
        finally:
            self._engine.close()

    @property
    def _opening(self) -> Messages:
        return [] if self._system is None else [{"role": "system", "content": self._system}]

    def _start(self) -> None:
        def interrupt_on_failure() -> None:
            try:
                engine.wait()
            except PipelineError as error:
                if engine is self._engine:
                    self._failure = error
                    self._is_waiting.wait()
                    interrupt_self()  # so that readline restores the terminal

        (engine := self._engine).start()
        self._conversation = engine.conversation()
        threading.Thread(target=interrupt_on_failure, daemon=True).start()

    def _restore(self) -> None:
        if self._session:
            self._session.restore(self._conversation)
            if saved := self._session.messages:
                log.info("going on with a chat of %d messages", len(saved))
            self._turns = [one for one in saved if one["role"] != "system"]
            if self._system is None:  # a --system takes the place of the one that was saved
                self._system = next((m["content"] for m in saved if m["role"] == "system"), None)

    def _next_line(self) -> str | None:
        """None at the end. A failure of the ring interrupts the wait."""
        while True:
            try:
                with self._terminal.interruptible():
                    self._is_waiting.set()
                    line = self._terminal.read()
            except EOFError:
                return None
            except (KeyboardInterrupt, Stopped) as interrupt:
                if self._failure:
                    raise self._failure from None
                if isinstance(interrupt, Stopped):
                    raise
                _say("\nCtrl-D or /exit ends the chat.")
            else:
                if line:
                    return None if line in ("/exit", "/bye") else line
            finally:
                self._is_waiting.clear()

    def _take(self, line: str) -> None:
        """A chat goes on after an error only if someone is at the terminal."""
        command = _COMMAND.fullmatch(line)
        try:
            if command and command[1] in self._commands:
                self._commands[command[1]](command[2] or "")
            elif command and not command[2] and self._terminal.is_interactive:
                raise InputError(f"there is no command {line}; /help lists them")
            else:
                self._answer(line)
        except PipelineError as error:
            has_ended = self._engine.status().state == "closed" or self._failure
            if not self._terminal.is_interactive or has_ended:
                raise
            log.warning("%s. The chat is kept.", str(error).removesuffix("."))

    # Turns.

    def _answer(self, question: str) -> None:
        """What the screen shows of a reply goes into the chat, however the reply ends."""
        asked, pieces = dict[str, Any](role="user", content=question), list[str]()
        if self._images:  # they go with this one try, so that a bad one does not fail the next
            asked["images"], self._images = self._images, []
        try:
            with self._terminal.interruptible():
                self._stream(asked, pieces)
        except KeyboardInterrupt:
            show("\n")
            log.info("stopped" if pieces else "stopped; the question is not kept")
        finally:
            if pieces:
                self._turns += [asked, {"role": "assistant", "content": "".join(pieces)}]
        if self._session and pieces:
            self._session.save_chat(self._conversation, self._opening + self._turns)

    def _stream(self, asked: dict[str, Any], pieces: list[str]) -> None:
        """If the context fills up meanwhile, old turns make room, and the reply goes on."""
        left, latest = self._sampling.get("max_tokens", -1), [asked]
        self._make_room(latest, left)
        while True:
            options = self._sampling | {"max_tokens": left}
            try:
                reply = self._conversation.stream(self._opening + self._turns + latest, **options)
            except PromptTooLongError:  # for the memory, which may hold less than the context
                if not self._turns:
                    raise
                self._drop(self._starts()[1])
                continue
            try:
                for piece in reply:
                    pieces.append(piece)
                    show(piece)
            finally:
                reply.cancel()
            self._last = done = reply.result()
            pieces += [""] * (not pieces)
            log.debug(
                "%d of %d prompt tokens were cached", done.cached_tokens, len(done.prompt_tokens)
            )
            left -= len(done.tokens) * (left > 0)
            is_cut = done.finish_reason == "length" and left != 0
            show("\n" * (not (is_cut and self._turns) or sys.stdout.isatty()))
            if not (is_cut and self._turns):
                break
            latest = [asked, {"role": "assistant", "content": "".join(pieces)}]
            self._make_room(latest, left, at_least=1)
        if is_cut:
            log.warning(
                "this turn alone fills the context or the memory, so the reply is cut short"
            )

    def _make_room(self, latest: Messages, most: int, at_least: int = 0) -> None:
        """Drop the fewest old turns that leave room for a reply of `most` tokens to begin."""
        engine = self._engine
        room = engine.context // _REPLY_SHARE
        room = min(room, most) if most > 0 else room
        engine.tokenize(self._opening + latest)  # if that fails, nothing is dropped for it
        for start in self._starts()[at_least:]:
            try:
                length = len(engine.tokenize(self._opening + self._turns[start:] + latest))
            except PromptTooLongError:
                continue
            if length + room <= engine.context:
                break
        self._drop(start)

    def _starts(self) -> list[int]:
        """Where each turn begins, and the last one ends."""
        later = (at for at, one in enumerate(self._turns) if at and one["role"] == "user")
        return [0, *later, len(self._turns)]

    def _drop(self, messages: int) -> None:
        if turns := self._starts().index(messages):
            del self._turns[:messages]
            which = f"{turns} oldest turns are" if turns > 1 else "oldest turn is"
            log.warning("the context is full, so the %s dropped", which)

    # Commands.

    def _help(self, _: str) -> None:
        _say(_HELP)

    def _clear(self, _: str) -> None:
        self._turns, self._last, self._images = [], None, []

    def _attach(self, name: str) -> None:
        if name == "-":
            self._images = []
        elif name:
            images = [*self._images, image_bytes(_as_typed(name))]
            self._check_images(images)
            self._images = images
        count = len(self._images)
        _say(f"{count or 'No'} {'images go' if count > 1 else 'image goes'} with the next message.")

    def _check_images(self, images: list[bytes]) -> None:
        if images:
            self._engine.tokenize("", images=images)

    def _set_system(self, text: str) -> None:
        if text:
            self._system = None if text == "-" else text
        _say("There is no system message." if self._system is None else f"System: {self._system}")

    def _set(self, words: str) -> None:
        if words:
            key, _, text = re.sub(r"^parameter\s+", "", words).replace("=", " ", 1).partition(" ")
            if not (text := text.strip()):
                raise InputError("/set takes a name and a value, as in /set temp 0.2")
            setting, options = Setting(key, text, "/set"), options_of(SamplingParams)
            (name,) = read_settings([setting], options, lambda option, value: value)
            others = {one: value for one, value in self._sampling.items() if one != name}
            if text != "-":
                value = {"true": True, "false": False}.get(text, text) if name != "stop" else text
                others[name] = getattr(SamplingParams.of(**{name: value}), name)
            self._sampling = others
        now = SamplingParams.of(**self._engine.sampling_defaults | self._sampling).as_options()
        shown = {name: now[name]} if words else now
        _say("\n".join(aligned([(key, json.dumps(value)) for key, value in shown.items()])))

    def _model(self, model: str) -> None:
        """The present model stays until the new one has been opened, and returns if that fails."""
        old = self._engine.params
        if not model:
            from pipeline.model.files.pulled import pulled_models

            own = self._engine.checkpoint.name
            names = dict.fromkeys([own, *(one.name for one in pulled_models())])
            _say("\n".join(f"{'*' if name == own else ' '} {name}" for name in names))
            return
        if old.trace or old.dump_folder:
            raise InputError("--trace and --dump-folder record one model, so it cannot be changed")
        vision = "off" if old.vision == "off" else "auto"
        engine = _opened(replace(old, model=model, mmproj=None, vision=vision))
        if not engine.sees and (self._images or any("images" in one for one in self._turns)):
            raise InputError(
                f"{engine.checkpoint.name} cannot see this chat's images; /clear first"
            )
        engine.checkpoint.fetch(engine.checkpoint.all_tensors())
        try:
            self._switch(engine)
        except PipelineError:
            self._switch(_opened(old))
            raise
        log.info("%s goes on with the chat; /clear starts a new one", engine.checkpoint.name)

    def _switch(self, engine: Engine) -> None:
        old, self._engine, self._last = self._engine, engine, None
        old.close()
        self._start()

    def _stats(self, _: str) -> None:
        engine, done = self._engine, self._last
        used = len(done.prompt_tokens) + len(done.tokens) if done else 0
        lines = [f"{engine.checkpoint.name}: {used:,} of {engine.context:,} tokens of context"]
        if done:
            lines += [
                f"prompt: {len(done.prompt_tokens):,} tokens, {done.cached_tokens:,} cached, "
                f"at {done.prefill_tokens_per_s:.1f} tokens/s",
                f"reply: {len(done.tokens):,} tokens at {done.decode_tokens_per_s:.1f} tokens/s, "
                f"the first after {done.first_token_s:.2f} s, with the seed {done.seed}",
            ]
        _say("\n".join([*lines, *aligned(machine_rows(summary(engine.status(), "").machines))]))


def _opened(params: ContextParams) -> Engine:
    engine = Engine(params, shows_start=True)
    engine.tokenize([{"role": "user", "content": ""}])  # fails now without a template
    return engine


def _as_typed(name: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with contextlib.suppress(ValueError):
        if not os.path.exists(name) and len(words := shlex.split(name)) == 1:
            return words[0] if os.path.exists(words[0]) else name
    return name


def _say(text: str) -> None:
    print(text, file=sys.stderr)
