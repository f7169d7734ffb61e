"""The text of --comm-datatype: `TYPE[:option=value...]`, or one such for each link, by slash."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pipeline.errors import InputError

from . import plugins
from .plugins import AUTO as AUTO
from .plugins import BUILT_IN as BUILT_IN
from .plugins import Plugin
from .plugins import load_plugins as load_plugins

EXACT = "f32"
_SPARSE = ("f32_sparsity", "sparse")
_MAX_CHARACTERS = 1024  # in one link's entry


class Datatype(NamedTuple):
    """One link's entry in --comm-datatype, with its options and its plugin looked up."""

    name: str
    text: str  # as it travels: with every option, so that a receiver needs no defaults
    options: Mapping[str, Any] = MappingProxyType({})
    plugin: Plugin | None = None

    @property
    def stateful(self) -> bool:
        return self.plugin is not None and self.plugin.stateful


_PLAIN = {name: Datatype(name, name) for name in (*BUILT_IN, AUTO)}


def names() -> list[str]:
    """Every datatype that this process knows, plugins last."""
    plugins.discover()
    return [*_PLAIN, *plugins.registered]


def resolve(entry: str) -> Datatype:
    if plain := _PLAIN.get(entry):
        return plain
    name, given = _parse(entry)
    if name in _PLAIN:
        return _PLAIN[name]
    plugin = plugins.registered[name]
    options = {key: option.default for key, option in plugin.options.items()} | given
    return Datatype(name, _spell(name, options), MappingProxyType(options), plugin)


def normal_form(datatype: Any) -> str:
    """Checks every entry, and keeps only the options that were given."""
    if not isinstance(datatype, str):
        raise InputError(f"{datatype!r} is not the name of a datatype")
    if "," in datatype:
        raise InputError(
            f"{datatype!r:.80} has a comma; links are separated by slash, as in rot4/f16/f32, "
            "and options by colon"
        )
    return "/".join(_spell(*_parse(entry)) for entry in datatype.split("/"))


def per_link(datatype: str, ranks: int) -> list[str]:
    """What each rank sends. The link to the head feeds the logits, so it is exact unless listed."""
    entries = datatype.split("/")
    if len(entries) == 1:
        entries *= ranks - 1
    if len(entries) not in (ranks - 1, ranks):
        counts = f"1, {ranks - 1}" if ranks > 2 else "1"
        counts += f", or {ranks} with the last for the link back to the head"
        advice = f"a ring of {ranks} ranks takes {counts}" if ranks > 1 else "one rank has no links"
        raise InputError(f"--comm-datatype {datatype} has {len(entries)} types, but {advice}")
    return [*entries, EXACT][:ranks]


def is_sparse(datatype: str) -> bool:
    """Whether --comm-sparse-percentage changes what any of its links carries."""
    return any(entry.strip().lower() in _SPARSE for entry in datatype.split("/"))


def _parse(entry: str) -> tuple[str, dict[str, Any]]:
    if len(entry) > _MAX_CHARACTERS:
        raise InputError(f"a link's datatype has at most {_MAX_CHARACTERS} characters")
    written, *settings = (part.strip() for part in entry.split(":"))
    name = written.lower()
    if name not in _PLAIN and name not in plugins.registered and name not in names():
        if name in plugins.broken:
            raise InputError(f"the codec {name!r} is unusable: {plugins.broken[name]}")
        raise InputError(
            f"{written!r:.80} is not one of {', '.join(names())}; "
            "a codec of your own needs --comm-plugin FILE"
        )
    known = {} if name in _PLAIN else plugins.registered[name].options
    given = {}
    for setting in settings:
        key, equals, value = (part.strip() for part in setting.partition("="))
        key = key.lower()
        if key not in known:
            others = f"it has {', '.join(known)}" if known else "it takes none"
            raise InputError(f"{name} has no option {key!r:.80}; {others}")
        if not equals or key in given:
            raise InputError(f"{name}'s option {key} needs one value, as in {name}:{key}=VALUE")
        try:
            given[key] = known[key]._parse(value)
        except InputError as error:
            raise InputError(f"{name}'s option {key}: {error}") from None
    return name, given


def _spell(name: str, options: Mapping[str, Any]) -> str:
    words = {key: str(v).lower() if isinstance(v, bool) else v for key, v in options.items()}
    return name + "".join(f":{key}={word}" for key, word in words.items())
