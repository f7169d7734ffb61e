"""The one reader of a file's keys and values as options, for config, machine and preset files."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.options import Option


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
    """Each setting under its option's name, with its value converted.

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
