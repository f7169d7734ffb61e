"""--config: flags from a TOML file that all hosts can share. docs/cluster.md gives the rules."""

import argparse
import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import InputError
from pipeline.options import flag

from .text_files import read_text

VERSION = 1
MAX_BYTES = 1 << 20
_NOT_IN_A_FILE = ("help", "version", "config", "verbose")

Settings = dict[str, Any]  # as argparse would store them


@dataclass
class Config:
    path: str
    shared: Settings = field(default_factory=dict)
    head: Settings = field(default_factory=dict)
    worker: Settings = field(default_factory=dict)
    ranks: dict[int, Settings] = field(default_factory=dict)
    _applied: set[str] = field(default_factory=set)

    def apply(self, settings: Mapping[str, Any], flags: argparse.Namespace) -> None:
        """The command line wins."""
        for name, value in settings.items():
            if value is not False and not is_given(flags, name):
                setattr(flags, name, value)
                self._applied.add(name)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """An error about a flag that the user did not type says where it came from."""
        try:
            yield
        except InputError as error:
            named = re.findall(r"--[a-z-]+", str(error))
            if own := sorted({flag(name) for name in self._applied}.intersection(named)):
                raise InputError(f"{error} ({self.path} sets {' and '.join(own)})") from error
            raise


def is_given(flags: argparse.Namespace, name: str) -> bool:
    value = getattr(flags, name, None)
    return value is not None and value is not False


def read_config(path: str, actions: Mapping[str, argparse.Action]) -> Config:
    """`actions` are pipeline-run's, by flag."""
    path = os.path.expanduser(path)
    text = read_text(path, MAX_BYTES)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}. {_advice(text, str(error))}") from None
    if (version := document.pop("version", VERSION)) != VERSION:
        raise InputError(f"{path} has version {version!r:.20}, and this release reads {VERSION}")

    def table(content: Any, name: str) -> Settings:
        where = f"{path}, [{name}]" if name else path
        if not isinstance(content, dict):
            raise InputError(f"{path}: {name} must be a table, under a line [{name}]")
        return _settings(content, where, os.path.dirname(path), actions)

    config = Config(path)
    config.head, config.worker = (table(document.pop(n, {}), n) for n in ("head", "worker"))
    for rank, content in (document.pop("rank") if _has_ranks(document) else {}).items():
        if not re.fullmatch(r"[0-9]{1,3}", rank):
            raise InputError(f"{path}: [rank.{rank:.20}] needs a rank's number, as in [rank.1]")
        config.ranks[int(rank)] = table(content, f"rank.{rank}")
    config.shared = table(document, "")
    return config


def _advice(text: str, problem: str) -> str:
    at = re.search(r"at line ([0-9]+)", problem)
    line = text.split("\n")[int(at[1]) - 1] if at else text.rpartition("\n")[2]
    if "\\" in line:
        return "Put a path with backslashes in 'single quotes'."
    return f'It has {line!a:.80}, where a line is like model = "text".'


def _has_ranks(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("rank"), dict)


def _settings(
    table: Mapping[str, Any], where: str, folder: str, actions: Mapping[str, argparse.Action]
) -> Settings:
    keys = {
        name.lstrip("-"): action
        for name, action in actions.items()
        if action.dest not in _NOT_IN_A_FILE
    }
    settings = {}
    for key, value in table.items():
        if not (action := keys.get(key.lstrip("-").replace("_", "-"))):
            close = difflib.get_close_matches(key, [*keys, "head", "worker"], 1)
            advice = f"; try {close[0]}" if close else ""
            raise InputError(f"{where}: {key!r:.80} is not a flag that a file may set{advice}")
        if action.dest in settings:
            raise InputError(f"{where}: {flag(action.dest)} is set twice, under two names")
        try:
            settings[action.dest] = _stored(action, value, folder)
        except InputError as error:
            raise InputError(f"{where}: {key} {error}") from None
    return settings


def _stored(action: argparse.Action, value: Any, folder: str) -> Any:
    """What the flag would have left. False leaves it out."""
    kind = str(action.metavar)
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise InputError("must be true or false, without quotes")
        return value
    if isinstance(value, bool):
        if "on|off" in kind:
            return "on" if value else "off"
        if action.const:
            return action.const if value else False
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool) or not isinstance(item, str | int | float) for item in items):
        raise InputError(f"takes {kind}, as text in quotes or a number")
    texts = [_beside(folder, str(item), kind) for item in items]
    if isinstance(action, argparse._AppendAction):
        return texts
    if isinstance(value, list) and not re.search("[,/]", kind):
        raise InputError("takes one value, not a list")
    return ",".join(texts)


def _beside(folder: str, text: str, kind: str) -> str:
    """A relative path starts at the file's folder. A model that is not there is a hub id."""
    if not re.search("FILE|DIR|MODEL", kind) or text in ("", "-", *kind.split("|")):
        return text
    path = os.path.join(folder, os.path.expanduser(text))
    is_path = "MODEL" not in kind or text.endswith(".gguf") or os.path.exists(path)
    return path if is_path else text
