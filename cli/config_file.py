"""--config: flags from a TOML file that all hosts can share. docs/cluster.md gives the rules."""

import argparse
import contextlib
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline import ContextParams
from pipeline.cluster.launch import find_launch
from pipeline.errors import InputError
from pipeline.options import (
    Kind,
    Option,
    OptionError,
    flag,
    options_of,
    pick,
    read_table,
    without_scale,
)

from .flags import given
from .task import FLAG_GROUPS, SERVING, SET_BY_THE_HEAD, TASKS, TaskParams
from .text_files import read_text

VERSION = 1
MAX_BYTES = 1 << 20

Settings = dict[str, Any]  # as argparse would store them, or False for a flag that is left out


class ConfigFile:
    """The tables of a config file: shared, for the head, for workers, and for single ranks."""

    def __init__(self, path: str) -> None:
        self._path = path = os.path.expanduser(path)
        document = _parse(path)
        self._head = self._table(document.pop("head", {}), "head")
        self._worker = self._table(document.pop("worker", {}), "worker")
        self._ranks: dict[int, Settings] = {}
        if isinstance(document.get("rank"), dict):  # or else it is the flag --rank
            for rank, table in document.pop("rank").items():
                if not re.fullmatch(r"[0-9]{1,3}", rank):
                    problem = f"[rank.{rank:.20}] needs a rank's number, as in [rank.1]"
                    raise InputError(f"{path}: {problem}")
                self._ranks[int(rank)] = self._table(table, f"rank.{rank}")
        self._shared = self._table(document, "")

    def _for_head(self) -> Settings:
        return self._shared | self._head | self._ranks.get(0, {})

    def _for_process(self, flags: argparse.Namespace) -> Settings:
        """The settings that are meant for a process with this command line."""
        if "configurable" in flags:  # a command of pipeline-ctl or pipeline-bench
            return pick(self._for_head(), flags.configurable)
        place = {name: value for name, value in self._shared.items() if value}
        place |= given(flags, ContextParams)
        launch = find_launch(place)
        rank = launch.rank if launch else _rank_number(place.get("rank", 0))
        if rank or place.get("join") or str(place.get("role")).lower() == "worker":
            own = self._ranks.get(rank, {}) if rank else {}
            return _without(self._shared, SET_BY_THE_HEAD) | self._worker | own
        if any(task in flags for task in TASKS):  # the command line's task replaces the file's
            others = TaskParams.options() if "serve" in flags else SERVING
            return _without(self._for_head(), {*TASKS, *others})
        return self._for_head()

    @contextlib.contextmanager
    def applied(self, flags: argparse.Namespace) -> Iterator[None]:
        """Add the settings that the command line lacks. An error inside then names this file."""
        on_the_line = [name for name, value in vars(flags).items() if _is_set(value)]
        settings = _without(self._for_process(flags), on_the_line)
        added = {name: value for name, value in settings.items() if _is_set(value)}
        vars(flags).update(added)
        try:
            yield
        except OptionError as error:
            if names := " and ".join(flag(name) for name in error.options if name in added):
                raise InputError(f"{error} ({self._path} sets {names})") from error
            raise
        except InputError as error:
            if added:
                raise InputError(f"{error} (some flags come from {self._path})") from error
            raise

    def _table(self, table: Any, name: str) -> Settings:
        return read_table(
            table,
            f"{self._path}, [{name}]" if name else self._path,
            options_of(*FLAG_GROUPS),
            convert=partial(_as_flag, os.path.dirname(self._path)),
            other_keys=("head", "worker"),
        )


def _parse(path: str) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        at = re.search(r"at line ([0-9]+)", str(error))  # tomllib gives it in no other way
        line = text.split("\n")[int(at[1]) - 1 if at else -1]
        advice = f'It has {line!a:.80}, where a line is like model = "text".'
        if "\\" in line:
            advice = "Put a path with backslashes in 'single quotes'."
        raise InputError(f"{path} is not TOML: {error}. {advice}") from None
    if (version := document.pop("version", VERSION)) != VERSION:
        raise InputError(f"{path} has version {version!r:.20}, and this release reads {VERSION}")
    return document


def _as_flag(folder: str, option: Option, value: Any) -> Any:
    """A TOML value as the flag's text. The params check it later, and only where it is used."""
    if option.kind is Kind.SWITCH:
        if not isinstance(value, bool):
            raise InputError("it must be true or false, without quotes")
        return value
    if isinstance(value, bool) and option.kind is Kind.ON_OFF:
        return "on" if value else "off"
    if isinstance(value, bool) and option.bare:
        return option.bare if value else False
    items = value if isinstance(value, list) else [value]
    if any(type(item) not in (str, int, float) for item in items):
        raise InputError(f"it takes {option.metavar}, as text in quotes or a number")
    texts = [_resolved(folder, option, str(item)) for item in items]
    if option.repeats:
        return texts
    if isinstance(value, list) and option.kind is not Kind.LIST:
        raise InputError("it takes one value, not a list")
    return ",".join(texts)


def _resolved(folder: str, option: Option, text: str) -> str:
    """A relative path starts at the file's folder. A model that is not there is a hub id."""
    if option.kind is Kind.SCALED:
        text, scale = without_scale(text)
        return _resolved(folder, replace(option, kind=Kind.MODEL), text) + scale
    if option.kind not in (Kind.PATH, Kind.MODEL) or text in ("", "-", *option.keywords):
        return text
    path = os.path.join(folder, os.path.expanduser(text))
    is_path = option.kind is Kind.PATH or text.endswith(".gguf") or os.path.exists(path)
    return path if is_path else text


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _without(settings: Settings, names: Collection[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def _rank_number(rank: object) -> int:
    """0 for a bad one, which the params then refuse."""
    return int(text) if (text := str(rank).strip()).isdecimal() and len(text) < 9 else 0
