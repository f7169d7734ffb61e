"""--resume: a sweep's results so far, one on each line of a file. See docs/formats.md."""

import contextlib
import io
import json
import os
from collections.abc import Mapping
from typing import IO, Any, Generic, TypeVar

import msgspec

from pipeline.errors import InputError, PipelineError
from pipeline.system.files import lock

FORMAT = "pipeline-run sweep"
VERSION = 1
_MAX_LINE_BYTES = 256 << 20

Result = TypeVar("Result")


class _About(msgspec.Struct):
    format: str
    version: int
    bench: str = ""


class _Line(msgspec.Struct, Generic[Result], omit_defaults=True):
    facts: dict[str, Any] = {}
    results: dict[str, Result] = {}


class Journal(Generic[Result], contextlib.AbstractContextManager["Journal[Result]"]):
    """Results by key, and the facts under which they were measured. With no path, only in memory.

    A fact never changes, so results of different provenance never meet. It is written only with
    the next result, so a run that a mistyped flag ends leaves nothing to refuse the right one.
    """

    def __init__(self, path: str | None, bench: str, kind: Any) -> None:
        """`kind` is the type of a result, against which a stored one is checked."""
        self.results: dict[str, Result] = {}
        self._facts: dict[str, Any] = {}
        self._unwritten: dict[str, Any] = {}
        self._path = path
        self._file: IO[bytes] | None = None
        if not path:
            return
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"--resume: {path} is not a file")
        try:
            with contextlib.ExitStack() as stack:
                self._file = file = stack.enter_context(io.FileIO(path, "a+"))
                if not lock(file):
                    raise InputError(f"--resume: another sweep is using {path}")
                with open(path, "rb") as lines:
                    file.truncate(whole := self._read(lines, bench, kind))
                if not whole:
                    self._append(_About(FORMAT, VERSION, bench))
                stack.pop_all()
        except OSError as error:
            raise InputError(f"--resume: cannot use {path}: {error.strerror}") from None

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Note these facts. Raises InputError if the file has another value for one."""
        if not self._file:
            return
        facts = json.loads(json.dumps(facts))  # as they will be read back
        for name, value in facts.items():
            if self._facts.get(name, value) != value:
                raise InputError(
                    f"--resume: {self._path} was measured with another {name}: "
                    f"{self._facts[name]!r:.150} then, and {value!r:.150} now. Name a new file."
                )
        self._unwritten |= {name: value for name, value in facts.items() if name not in self._facts}
        self._facts |= facts

    def add(self, key: str, result: Result) -> None:
        self.results[key] = result
        self._append(_Line(self._unwritten, {key: result}))
        self._unwritten = {}

    def _read(self, lines: IO[bytes], bench: str, kind: Any) -> int:
        """Returns the size of the whole lines. A killed sweep may have left part of another."""
        if not (first := lines.readline(1024)):
            return 0
        about = None
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            about = msgspec.json.decode(first, type=_About)
        if not about or about.format != FORMAT or not first.endswith(b"\n"):
            raise InputError(f"--resume: {self._path} is not a sweep's file. Name a new one.")
        if (about.version, about.bench) != (VERSION, bench):
            raise InputError(
                f"--resume: {self._path} is version {about.version} of {about.bench!r:.40}, and "
                f"this is version {VERSION} of {bench!r}"
            )
        whole, decoder = len(first), msgspec.json.Decoder(_Line[kind])
        try:
            while (text := lines.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
                line = decoder.decode(text)
                self._facts |= line.facts
                self.results |= line.results
                whole += len(text)
            if lines.read(1):
                raise msgspec.DecodeError("a line is too long")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(
                f"--resume: {self._path} is damaged at byte {whole}: {error}"
            ) from None
        return whole

    def _append(self, line: msgspec.Struct) -> None:
        rest = memoryview(msgspec.json.encode(line) + b"\n" if self._file else b"")
        try:
            while self._file and rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise PipelineError(f"--resume: cannot write {self._path}: {error.strerror}") from None
