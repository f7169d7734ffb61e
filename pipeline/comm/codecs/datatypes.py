"""The datatypes that a process knows, built in or from plugins, and the text that names them.

That text is --comm-datatype's: `TYPE[:option=value...]`, or one such for each link, by slash.

A plugin's code is loaded only from this machine's own flags, scripts and installed packages.
Nothing here is ever called with a path or a module that a peer named.
"""

import base64
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import logging
import math
import os
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.errors import InputError
from pipeline.options import integer, number, one_of

from . import calibration

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "pipeline_run.codecs"
AUTO = "auto"
SHAPED = "shaped"
BUILT_IN = (
    *("f32", "f16", "bf16", "f32_sparsity", "sparse"),
    *("q8_0", "q4_0", "q2_k", "rot2", "rot3", "rot4", "rot6", SHAPED),
)
EXACT = "f32"
_EXCHANGE = "exchange="
_SPARSE = ("f32_sparsity", "sparse")
_MAX_CHARACTERS = 1024  # in one link's entry
_NAME = re.compile(r"[a-z][a-z0-9_-]{0,31}")
_WORD = re.compile(r"[A-Za-z0-9_.+-]{1,64}")  # none of a datatype string's separators


@dataclass(frozen=True)
class CodecOption:
    """One option of a codec. Its type is that of its default: bool, int, float or str.

    With the default `b""` it names a calibration file, and the codec gets that file's bytes.
    """

    default: bool | int | float | str | bytes
    help: str = ""
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    choices: Sequence[bool | int | float | str] | None = None

    def __post_init__(self) -> None:
        if self.is_file:
            return
        if type(self.default) not in (bool, int, float, str):
            raise InputError(
                f'a default is a bool, int, float or str, or b"", not {self.default!r}'
            )
        try:
            self._parse(str(self.default))
        except InputError as error:
            raise InputError(f"a bad default: {error}") from None

    @property
    def is_file(self) -> bool:
        return isinstance(self.default, bytes) and not self.default

    def _parse(self, text: str) -> Any:
        if self.is_file:
            return calibration.parse(text)
        value: Any = text
        if isinstance(self.default, bool):
            value = one_of("true", "false", "1", "0")(text) in ("true", "1")
        elif isinstance(self.default, int):
            low = -(1 << 63) if self.low is None else math.ceil(max(self.low, -(1 << 63)))
            high = 1 << 63 if self.high is None else math.floor(min(self.high, 1 << 63))
            value = integer(low, high)(text)
        elif isinstance(self.default, float):
            least = -sys.float_info.max if self.low is None else self.low
            most = sys.float_info.max if self.high is None else self.high
            value = number(least, most)(text)
        elif not _WORD.fullmatch(text):
            raise InputError(f"{text!r:.80} is not a word of 1 to 64 letters, digits and _.+-")
        if self.choices is not None and value not in self.choices:
            raise InputError(f"{text!r} is not one of {', '.join(map(str, self.choices))}")
        return value


@dataclass(frozen=True, kw_only=True)
class CodecContext:
    """What a codec is told about the rows of one call, which belong to one sequence."""

    options: Mapping[str, Any]  # every option, as the sender had it
    layer: int | None  # how many layers come before the cut; None outside a ring
    positions: "NDArray[np.int64]"  # each row's place in its sequence
    rows: int
    width: int
    state: dict[Any, Any] | None  # this side's, for this sequence; None unless `stateful`


@dataclass(frozen=True)
class Plugin:
    """A codec that `register_codec` has added."""

    name: str
    encode: Callable[[Any, CodecContext], Any]
    decode: Callable[[bytes, CodecContext], Any]
    help: str
    options: dict[str, CodecOption]
    stateful: bool
    file: str | None  # the --comm-plugin file that registered it
    entry_point: str | None  # or else the entry point; with neither, a script did


registered: dict[str, Plugin] = {}
broken: dict[str, str] = {}  # why a codec that should be here is not
loaded_files: list[str] = []
_lock = threading.RLock()
_source: dict[str, str] = {}  # the file or entry point that is being loaded
_discovered = False
_installed = False  # the head's codecs are installed, so this process is a --local worker


def register_codec(
    name: str,
    encode: Callable[[Any, CodecContext], Any],
    decode: Callable[[bytes, CodecContext], Any],
    *,
    help: str = "",
    options: Mapping[str, CodecOption] | None = None,
    stateful: bool = False,
) -> None:
    """Add a wire datatype. docs/extending.md walks through it.

    `encode(x, context)` turns float32 `[rows, width]` into bytes, and `decode(payload, context)`
    turns them back.
    """
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise InputError(f"the options of the codec {name!r} must map names to CodecOptions")
    for word in (name, *options):
        if not isinstance(word, str) or not _NAME.fullmatch(word):
            raise InputError(
                f"{word!r} cannot name a codec or its option: use up to 32 lower-case letters, "
                "digits, _ and -, starting with a letter"
            )
    if name in (*BUILT_IN, AUTO):
        raise InputError(f"{name!r} is a built-in datatype; give the codec another name")
    if not callable(encode) or not callable(decode):
        raise InputError(f"the codec {name!r} needs two functions, encode and decode")
    for key, option in options.items():
        if not isinstance(option, CodecOption):
            raise InputError(f"the option {key!r} of the codec {name!r} must be a CodecOption")
    with _lock:
        file, entry_point = _source.get("file"), _source.get("entry_point")
        if earlier := registered.get(name):
            if entry_point and not earlier.entry_point:
                return  # what the user loaded by hand comes before what is installed
            for here, there in ((file, earlier.file), (entry_point, earlier.entry_point)):
                if here and there and here != there:
                    raise InputError(f"the codec {name!r} is already registered by {there}")
        registered[name] = Plugin(
            name, encode, decode, str(help), dict(options), bool(stateful), file, entry_point
        )


def load_plugins(files: Iterable[str | os.PathLike[str]]) -> None:
    """Run each Python file, once in this process. It must register a codec."""
    for file in map(os.path.realpath, files):
        with _lock:
            if file not in loaded_files:
                _load_file(file)
                loaded_files.append(file)


def _load_file(file: str) -> None:
    if not os.path.isfile(file):
        raise InputError(f"there is no file {file}")
    name = "_pipeline_plugin_" + hashlib.sha256(os.fsencode(file)).hexdigest()[:12]
    spec = importlib.machinery.ModuleSpec(name, None, origin=file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look there
    module.__file__ = file
    try:
        with _loading(file=file), open(file, "rb") as source:
            # Not imported, which would leave a __pycache__ beside it and could miss a quick edit.
            exec(compile(source.read(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} cannot be loaded: {describe_failure(error)}") from error
    if not any(plugin.file == file for plugin in registered.values()):
        raise InputError(f"{file} registers no codec: it must call pipeline.register_codec")


def discover() -> None:
    """Load every installed entry point, once. One that fails matters only when it is named."""
    global _discovered
    with _lock:
        if _discovered:
            return None
        _discovered = True
        from importlib.metadata import entry_points

        try:
            found = entry_points(group=ENTRY_POINT_GROUP)
        except Exception as error:  # any installed package's damaged metadata
            return log.warning("installed codecs cannot be listed: %s", describe_failure(error))
        for entry in found:
            label = f"the entry point {entry.name} = {entry.value}"
            try:
                with _loading(entry_point=label):
                    target = entry.load()
                    if entry.attr:
                        target()
                if entry.name not in registered:
                    broken[entry.name] = f"{label} registers no codec of that name"
            except (Exception, SystemExit) as error:
                log.debug("%s failed", label, exc_info=True)
                broken[entry.name] = f"{label} cannot be loaded: {describe_failure(error)}"
    return None


@contextlib.contextmanager
def _loading(**source: str) -> Iterator[None]:
    """A plugin that fails leaves nothing registered, and what it prints stays out of --json."""
    before, outer = dict(registered), dict(_source)
    _source.clear()
    _source.update(source)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except BaseException:
        registered.clear()
        registered.update(before)
        raise
    finally:
        _source.clear()
        _source.update(outer)


def describe_failure(error: BaseException) -> str:
    """An exception from a plugin's code in one line, with the place in that code."""
    text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    ours = (f"{Path(__file__).parents[2]}{os.sep}", os.path.dirname(importlib.__file__), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    if theirs:
        theirs = [frame for frame in theirs if frame.filename == theirs[0].filename]
        text += f" ({theirs[-1].filename}, line {theirs[-1].lineno})"
    return " ".join(text.split())


def export_codecs() -> dict[str, Any]:
    """The head's codecs for its --local workers. They go down a pipe, and never over a socket.

    A worker loads plugin files and entry points for itself. What a script or a notebook registered
    may exist in no file, so that goes by cloudpickle.
    """
    if _installed:  # a module that it imports for a codec would start workers without end
        raise InputError("a codec's module must not start a ring when it is imported")
    pickles, failures = {}, {}
    for name, plugin in list(registered.items()):
        if not plugin.file and not plugin.entry_point:
            import cloudpickle

            try:
                pickles[name] = base64.b64encode(cloudpickle.dumps(plugin)).decode()
            except Exception as error:
                failures[name] = _advice(error)
    return {"files": loaded_files, "pickles": pickles, "failures": failures}


def install_codecs(exported: dict[str, Any]) -> None:
    """A codec that could not make the trip matters only when it is named."""
    global _installed
    _installed = True
    load_plugins(exported["files"])
    failures = dict(exported["failures"])
    for name, text in exported["pickles"].items():
        try:
            registered[name] = pickle.loads(base64.b64decode(text))
        except Exception as error:
            failures[name] = _advice(error)
    discover()
    for name, reason in failures.items():
        registered.pop(name, None)  # a namesake is not what the head means
        broken[name] = reason


def _advice(error: Exception) -> str:
    return (
        f"it could not be copied from the head's process ({type(error).__name__}: {error}). "
        "Put it in a file of its own, and give that to --comm-plugin, or to Ring as comm_plugin"
    )


class Datatype(NamedTuple):
    """One link's entry in --comm-datatype, with its options and its plugin looked up."""

    name: str
    text: str  # as it travels: with every option, so that a receiver needs no defaults
    options: Mapping[str, Any] = MappingProxyType({})
    plugin: Plugin | None = None

    @property
    def stateful(self) -> bool:
        return self.plugin is not None and self.plugin.stateful


_SHAPED_OPTIONS = {"bits": CodecOption(4.0, "a value, with each row's header", low=2, high=6)}
_PLAIN = {name: Datatype(name, name) for name in (*BUILT_IN, AUTO) if name != SHAPED}


def names() -> list[str]:
    """Every datatype that this process knows, plugins last."""
    discover()
    return [*BUILT_IN, AUTO, *registered]


def resolve(entry: str) -> Datatype:
    if plain := _PLAIN.get(entry):
        return plain
    name, given = _parse(entry)
    if name in _PLAIN:
        return _PLAIN[name]
    options = {key: option.default for key, option in _options_of(name).items()} | given
    return Datatype(name, _spell(name, options), MappingProxyType(options), registered.get(name))


def _options_of(name: str) -> Mapping[str, CodecOption]:
    if name == SHAPED:
        return _SHAPED_OPTIONS
    return {} if name in _PLAIN else registered[name].options


def is_shaped(entry: str) -> bool:
    """For an entry in its normal form."""
    return entry.partition(":")[0] == SHAPED


def normal_form(datatype: Any) -> str:
    """Checks every entry, and keeps only the options that were given."""
    if not isinstance(datatype, str):
        raise InputError(f"{datatype!r} is not the name of a datatype")
    if "," in datatype:
        raise InputError(
            f"{datatype!r:.80} has a comma; links are separated by slash, as in rot4/f16/f32, "
            "and options by colon"
        )
    links, exchange = _without_exchange(datatype)
    if len(exchange) > 1:
        raise InputError(f"{_EXCHANGE}TYPE is given twice")
    for one in map(resolve, exchange):
        if one.name == AUTO or one.stateful:
            raise InputError(f"a group's exchange needs a fixed type with no state, not {one.name}")
        if one.name == SHAPED:
            raise InputError(
                "shaped is fitted to a cut between layers; give an exchange a rot type"
            )
    named = [_EXCHANGE + _spell(*_parse(entry)) for entry in exchange]
    return "/".join([_spell(*_parse(entry)) for entry in links] + named)


def _without_exchange(datatype: str) -> tuple[list[str], list[str]]:
    entries = [
        (entry, entry.strip().lower().startswith(_EXCHANGE)) for entry in datatype.split("/")
    ]
    named = [entry.strip()[len(_EXCHANGE) :] for entry, is_named in entries if is_named]
    return [entry for entry, is_named in entries if not is_named], named


def for_links(datatype: str) -> str:
    """What the text says of the links between a ring's stages."""
    return "/".join(_without_exchange(datatype)[0]) or EXACT


def for_exchange(datatype: str) -> str:
    """What it says of the exchange within a group, which is exact unless it is named."""
    return next(iter(_without_exchange(datatype)[1]), EXACT)


def per_link(datatype: str, ranks: int) -> list[str]:
    """What each rank sends. The link to the head feeds the logits, so it is exact unless listed."""
    entries = for_links(datatype).split("/")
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
    links, exchange = _without_exchange(datatype)
    return any(entry.strip().lower() in _SPARSE for entry in (*links, *exchange))


def _parse(entry: str) -> tuple[str, dict[str, Any]]:
    if len(entry) > _MAX_CHARACTERS:
        raise InputError(f"a link's datatype has at most {_MAX_CHARACTERS} characters")
    written, *settings = (part.strip() for part in entry.split(":"))
    name = written.lower()
    if name not in (*BUILT_IN, AUTO) and name not in registered and name not in names():
        if name in broken:
            raise InputError(f"the codec {name!r} is unusable: {broken[name]}")
        raise InputError(
            f"{written!r:.80} is not one of {', '.join(names())}; "
            "a codec of your own needs --comm-plugin FILE"
        )
    known = _options_of(name)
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
    if name == SHAPED:
        words = {key: str(word).removesuffix(".0") for key, word in words.items()}
    return name + "".join(f":{key}={'' if word == b'' else word}" for key, word in words.items())
