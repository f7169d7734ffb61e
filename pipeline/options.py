"""How a dataclass field describes its own flag and checks its own value, and how files set it.

A converter takes a flag's text or a Python value, and returns the value in its one normal form.
"""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from decimal import Decimal
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from .errors import InputError

Converter = Callable[[Any], Any]

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?([kmgt]?)(ib|b|)")


class Kind(Enum):
    """What an option's value is, for the readers of files."""

    TEXT = auto()
    SWITCH = auto()  # its flag takes no value
    ON_OFF = auto()  # true and false stand for on and off
    LIST = auto()  # entries with commas between them
    PATH = auto()
    MODEL = auto()  # a path or a hub id
    SCALED = auto()  # the same, perhaps with a colon and a number after it


@dataclass(frozen=True)
class Option:
    """How one option is converted, spelt and explained."""

    convert: Converter
    metavar: str = ""
    help: str = ""
    group: str = ""  # the heading in --help
    aliases: tuple[str, ...] = ()
    kind: Kind = Kind.TEXT
    repeats: bool = False  # the flag may be given many times
    bare: str | None = None  # the value of the flag when it is given none
    keywords: tuple[str, ...] = ()  # values that are never taken for a path


class OptionError(InputError):
    """Bad input that is the fault of these options, so that a file that set them can be named."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options


def conflict(name: str, other: str) -> OptionError:
    return OptionError(f"{flag(name)} conflicts with {flag(other)}", name, other)


def option(
    default: Any,
    convert: Converter,
    metavar: str,
    help: str,
    group: str,
    *aliases: str,
    **more: Any,
) -> Any:
    """A field of Params. `more` sets the rest of Option; `switch` and `path` imply their kinds."""
    if convert is switch or convert is path:
        more["kind"] = Kind.SWITCH if convert is switch else Kind.PATH
    described = Option(convert, metavar, help, group, aliases, **more)
    return field(default=default, metadata={"option": described})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Params:
    """A group of options, each of which is converted and checked when the group is made.

    A field that is itself Params lends its options, under its own name as a prefix:
    `comm.datatype` is the option `comm_datatype` and the flag `--comm-datatype`.
    """

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if nested := _nested(item):
                if not isinstance(value, nested):
                    raise InputError(f"{item.name} must be a {nested.__name__}, not {value!r}")
            elif value is not None or item.default is not None:
                object.__setattr__(self, item.name, self._convert(item.name, value))

    @classmethod
    def _convert(cls, name: str, value: Any) -> Any:
        try:
            return cls.__dataclass_fields__[name].metadata["option"].convert(value)
        except (InputError, TypeError) as error:
            name = cls._prefix() + name
            raise OptionError(f"{flag(name)}: {error}", name) from error.__cause__

    @classmethod
    def _prefix(cls) -> str:
        return ""

    @classmethod
    def options(cls) -> dict[str, Field[Any]]:
        """Every option's field, by the option's name."""
        found: dict[str, Field[Any]] = {}
        for item in fields(cls):
            nested = _nested(item)
            found |= nested.options() if nested else {cls._prefix() + item.name: item}
        return found

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Make params from options named as the flags are, with underscores."""
        known = cls.options()
        for name in options.keys() - known.keys() - {item.name for item in fields(cls)}:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; try {close[0]}" if close else ""
            raise InputError(f"there is no option {name!r}{hint}")
        values = {}
        for item in fields(cls):
            name, nested = cls._prefix() + item.name, _nested(item)
            if nested and (own := pick(options, nested.options())):
                base = options[name].as_options() if name in options else {}
                values[item.name] = nested.of(**(base | own))
            elif name in options:
                values[item.name] = options[name]
            elif item.default is MISSING and not nested:
                raise InputError(f"{flag(name)} is required")
        return cls(**values)

    def as_options(self) -> dict[str, Any]:
        """What `of` takes to make these params again."""
        found: dict[str, Any] = {}
        for item in fields(self):
            value = getattr(self, item.name)
            found |= value.as_options() if _nested(item) else {self._prefix() + item.name: value}
        return found


def _nested(item: Field[Any]) -> type[Params] | None:
    return item.type if isinstance(item.type, type) and issubclass(item.type, Params) else None


def options_of(*groups: type[Params]) -> dict[str, Option]:
    return {
        name: item.metadata["option"] for group in groups for name, item in group.options().items()
    }


def pick(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def integer(low: int, high: int) -> Converter:
    def convert(value: Any) -> int:
        try:
            whole = isinstance(value, str | numbers.Integral) and not isinstance(value, bool)
            if whole and low <= int(value) <= high:
                return int(value)
        except ValueError:
            pass
        raise InputError(f"{value!r} is not a whole number from {low} to {high}")

    return convert


def number(low: float, high: float) -> Converter:
    def convert(value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            result = math.nan
        if not low <= result <= high:
            raise InputError(f"{value!r} is not a number from {low:g} to {high:g}")
        return result

    return convert


def one_of(*names: str) -> Converter:
    def convert(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise InputError(f"{value!r} is not one of {', '.join(names)}")
        return name

    return convert


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{value!r} is not True or False")
    return value


def path(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"{value!r} is not a path")
    return text


def without_scale(text: str) -> tuple[str, str]:
    """FILE:SCALE as FILE and :SCALE, which is empty if there is none."""
    match = re.fullmatch(r"(.+)(:[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)", text)
    return (match[1], match[2]) if match else (text, "")


def size(value: Any) -> int:
    """Bytes, from a number or from text such as 4GiB, 500 MB or 1.5G. A bare G is a GiB."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match:
        number, prefix, suffix = match.groups()
        scale = (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " ")
        if 0 < (count := int(Decimal(number) * scale)) < 1 << 60:
            return count
    raise InputError(f"{value!r} is not a size such as 4GiB or 500MB")


def shown_size(count: float) -> str:
    """Bytes, for a message."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


class Setting(NamedTuple):
    """One key of a file, with its value."""

    key: str
    value: Any
    where: str  # for messages: the file, with the line or the table


def read_settings(
    settings: Iterable[Setting],
    options: Mapping[str, Option],
    convert: Callable[[Option, Any], Any] = lambda option, value: option.convert(value),
    other_keys: Iterable[str] = (),
) -> dict[str, Setting]:
    """The settings of a config, machine or preset file, converted, under their options' names.

    A key is any name of a flag, in either case, with dashes or underscores. For an option that
    repeats, `convert` gives a list, and the lists are joined. `other_keys` serve only as hints.
    """
    names = {
        _normal(spelling): name
        for name, option in options.items()
        for spelling in (name, *option.aliases)
    }
    found: dict[str, Setting] = {}
    for key, value, where in settings:
        if (name := names.get(_normal(key))) is None:
            close = difflib.get_close_matches(_normal(key), [*names, *other_keys], 1)
            hint = f"; try {close[0]}" if close else ""
            raise InputError(f"{where}: it has the unknown key {key!r:.80}{hint}")
        option, earlier = options[name], found.get(name)
        if earlier and not option.repeats:
            raise InputError(f"{where}: {key} is already set at {earlier.where}, as {earlier.key}")
        try:
            value = convert(option, value)
        except InputError as error:
            raise InputError(f"{where}: {key}: {error}") from None
        found[name] = Setting(key, earlier.value + value if earlier else value, where)
    return found


def read_table(table: Any, where: str, options: Mapping[str, Option], **how: Any) -> dict[str, Any]:
    """The values of a TOML or JSON table, by option. `how` is for `read_settings`."""
    if not isinstance(table, dict):
        raise InputError(f"{where} is not a table of keys and values")
    settings = (Setting(key, value, where) for key, value in table.items())
    return {name: one.value for name, one in read_settings(settings, options, **how).items()}


def _normal(key: str) -> str:
    return key.lstrip("-").replace("_", "-").lower()
