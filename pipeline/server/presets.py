"""Reading --models-preset: INI files in which each section names a model and its flags."""

import difflib
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.options import Option, flag, pick
from pipeline.params import ContextParams, SamplingParams
from pipeline.params.presets import PresetParams
from pipeline.params.ring import RingOptions
from pipeline.params.serve import ServeParams

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20
MAX_PRESETS = 256
MAX_ALIAS = 200

_EVERY_MODEL = "*"
_FIRST = "load_on_startup"
_OTHER_NAMES = {"hf": "model", "hf_repo": "model", "n_gpu_layers": "gpu_layers"}  # llama.cpp's
_FILES = ("model", "draft")  # which may lie beside the preset
# Who the head is and whom it trusts stay the same from one model to the next.
_OF_THE_PROCESS = {
    *(RingOptions.options().keys() - {"local", "layer_split"}),
    *ServeParams.options(),
    *PresetParams.options(),
    *("comm_plugin", "trace", "dump_folder"),
}
_SWITCHES = dict.fromkeys(("true", "on", "yes", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "off", "no", "0"), False)
_COMMENT = r"(?:\s+[;#].*)?"


@dataclass(frozen=True)
class Preset:
    alias: str
    params: ContextParams
    sampling: Mapping[str, Any]  # defaults, for what a request leaves out
    where: str = ""  # file and line; empty for the model of -m
    is_first: bool = False


class _Entry(NamedTuple):
    value: Any
    where: str


@dataclass
class _Section:
    name: str
    where: str
    entries: dict[str, _Entry] = field(default_factory=dict)


def read_presets(path: str, flags: Mapping[str, Any]) -> list[Preset]:
    """`flags` are the command line's options, which hold where a file says nothing."""
    presets: dict[str, Preset] = {}
    for file in _files(Path(os.path.expanduser(path))):
        sections = _sections(file)
        common = [one for one in sections if one.name == _EVERY_MODEL]
        if len(common) > 1:
            raise InputError(f"{common[1].where}: [*] is already at {common[0].where}")
        for section in sections:
            if earlier := presets.get(section.name):
                raise InputError(f"{section.where}: [{section.name}] is already at {earlier.where}")
            if section.name != _EVERY_MODEL:
                entries = (common[0].entries if common else {}) | section.entries
                presets[section.name] = _preset(section, entries, flags)
            if len(presets) > MAX_PRESETS:
                raise InputError(f"{section.where}: there may be at most {MAX_PRESETS} presets")
    if not presets:
        raise InputError(f"{path} names no model. Add a line [ALIAS], and below it model = FILE.")
    first = [preset for preset in presets.values() if preset.is_first]
    if len(first) > 1:
        raise InputError(
            f"{first[1].where}: load-on-startup is also set at {first[0].where}, but the ring "
            "holds one model at a time"
        )
    return list(presets.values())


def _preset(section: _Section, entries: dict[str, _Entry], flags: Mapping[str, Any]) -> Preset:
    if "model" not in entries:
        raise InputError(f"{section.where}: [{section.name}] needs a line model = FILE")
    options = {**flags, **{name: entry.value for name, entry in entries.items()}}
    sampling = pick(options, SamplingParams.options())
    is_first = options.pop(_FIRST, False)
    try:
        params = ContextParams.of(**{k: v for k, v in options.items() if k not in sampling})
        sampling = pick(SamplingParams.of(**sampling).as_options(), sampling)
    except InputError as error:
        named = re.match(r"--([a-z-]+)", str(error))
        entry = entries.get(named[1].replace("-", "_")) if named else None
        if entry:
            raise InputError(f"{entry.where}: {error}") from None
        raise InputError(f"{section.where}: [{section.name}]: {error}") from None
    if params.model.endswith(".gguf") and not os.path.exists(params.model):
        log.warning("%s: there is no file %s", entries["model"].where, params.model)
    return Preset(section.name, params, sampling, section.where, is_first)


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = [one for one in path.iterdir() if one.suffix.lower() == ".ini"]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not (files := sorted(one for one in files if not one.name.startswith("."))):
        raise InputError(f"{path} holds no .ini file")
    return files


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    """Each line that says something, after its place."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{file} is larger than a preset file's {MAX_FILE_BYTES >> 20} MiB")
    text = data.decode(json.detect_encoding(data), "replace")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        where = f"{file}:{number}"
        line = line.lstrip("\ufeff").strip()  # files that were joined have a mark each
        if line and line[0] not in ";#":
            if re.search("[\0-\x08\x0a-\x1f\x7f\ufffd]", line):
                raise InputError(f"{where}: this is not text in UTF-8. Save it as UTF-8.")
            yield where, line


def _sections(file: Path) -> list[_Section]:
    """A file without sections is one model, which is named as the file is."""
    keys, sections = _keys(), [_Section(file.stem, f"{file}:1")]
    for where, line in _lines(file):
        if header := re.fullmatch(r"\[(.*?)\]" + _COMMENT, line):
            sections.append(_Section(header[1].strip(), where))
            continue
        key, equals, text = (part.strip() for part in line.partition("="))
        if not (equals and key) or key.startswith("["):
            raise InputError(f"{where}: expected [ALIAS] or KEY = VALUE, not {line[:80]!r}")
        try:
            if key == "version" and len(sections) == 1:
                if _unquoted(text) != "1":
                    raise InputError(f"this release reads presets of version 1, not {text!r}")
            else:
                _add(sections[-1], _name(key, keys), _unquoted(text), where, file.parent)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if not sections[0].entries:
        del sections[0]
    elif len(sections) > 1:
        where = next(iter(sections[0].entries.values())).where
        raise InputError(f"{where}: this key is in no section. Put it under [*] for every model.")
    for section in sections:
        if not (0 < len(section.name) <= MAX_ALIAS and section.name.isprintable()):
            raise InputError(f"{section.where}: an alias is 1 to {MAX_ALIAS} printable characters")
    return sections


def _options() -> dict[str, Option]:
    groups = ContextParams, SamplingParams, ServeParams, PresetParams
    return {name: f.metadata["option"] for one in groups for name, f in one.options().items()}


def _keys() -> dict[str, str]:
    """The option of each spelling, with underscores."""
    keys = {_FIRST: _FIRST} | _OTHER_NAMES
    for name, option in _options().items():
        keys |= {one.lstrip("-").replace("-", "_"): name for one in (name, *option.aliases)}
    return keys


def _name(key: str, keys: dict[str, str]) -> str:
    spelling = key.lstrip("-").replace("-", "_").lower()
    if (name := keys.get(spelling)) is None:
        close = difflib.get_close_matches(spelling, keys, 1)
        advice = f"try {close[0].replace('_', '-')}" if close else "keys are pipeline-run's flags"
        raise InputError(f"there is no key {key[:80]!r}; {advice}")
    if name in _OF_THE_PROCESS:
        raise InputError(f"{flag(name)} cannot differ between models; give it on the command line")
    return name


def _unquoted(text: str) -> str:
    if not text.startswith('"'):
        return re.sub(r"(^|\s)[;#].*", "", text).rstrip()
    if not (quoted := re.fullmatch(r'("(?:[^"\\]|\\.)*")' + _COMMENT, text)):
        raise InputError("a quoted value must end with its closing quote")
    try:
        return str(json.loads(quoted[1]))
    except ValueError:
        raise InputError("between quotes, write a backslash twice") from None


def _add(section: _Section, name: str, text: str, where: str, folder: Path) -> None:
    option, earlier = _options().get(name), section.entries.get(name)
    value: Any = text
    if not text:
        raise InputError(f"{flag(name)[2:]} has no value. Put one that starts with # in quotes.")
    if option and option.repeats:
        value = (*(earlier.value if earlier else ()), text)
    elif earlier:
        raise InputError(f"{flag(name)[2:]} is already set at {earlier.where}")
    elif not (option and option.metavar):
        if (value := _SWITCHES.get(text.lower())) is None:
            raise InputError(f"{flag(name)[2:]} is true or false, not {text[:80]!r}")
    elif name in _FILES or option.metavar in ("FILE", "DIR"):
        value = os.path.expanduser(text)
        beside = os.path.join(folder, value)
        if os.path.exists(beside) or (value.endswith(".gguf") and not os.path.exists(value)):
            value = beside
    section.entries[name] = _Entry(value, where)
