"""The INI files of --models-preset, in which each model is one section."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.model.files.digests import file_state
from pipeline.options import (
    Kind,
    Option,
    OptionError,
    Setting,
    flag,
    options_of,
    pick,
    read_settings,
    switch,
    without_scale,
)
from pipeline.params import ContextParams, SamplingParams
from pipeline.params.ring import RingOptions
from pipeline.params.serve import PresetParams, ServeParams

log = logging.getLogger(__name__)


MAX_FILE_BYTES = 1 << 20
MAX_PRESETS = 256
MAX_ALIAS = 200

_EVERY_MODEL = "*"
_FIRST = "load_on_startup"
_LLAMA_CPP_KEYS = {"model": ("hf", "hf-repo"), "gpu_layers": ("n-gpu-layers",)}
_OPTIONS = {_FIRST: Option(switch, kind=Kind.SWITCH)} | {
    name: replace(option, aliases=option.aliases + _LLAMA_CPP_KEYS.get(name, ()))
    for name, option in options_of(ContextParams, SamplingParams, ServeParams, PresetParams).items()
}
# Who the head is and whom it trusts stay the same from one model to the next.
_OF_THE_PROCESS = {
    *(RingOptions.options().keys() - {"local", "layer_split", "tensor_parallel"}),
    *ServeParams.options(),
    *PresetParams.options(),
    *("comm_plugin", "encoder", "trace", "dump_folder"),
    *("comm_calibration", "dump_layers", "dump_tokens"),
}
_SWITCHES = dict.fromkeys(("true", "on", "yes", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "off", "no", "0"), False)
_COMMENT = r"(?:\s+[;#].*)?"


class Preset(NamedTuple):
    """A model that the server offers, with the options that it runs with."""

    alias: str
    params: ContextParams
    sampling: Mapping[str, Any]  # defaults, for what a request leaves out
    where: str = ""  # file and line; empty for the model of -m
    is_first: bool = False


class _Section(NamedTuple):
    name: str
    where: str
    settings: list[Setting]


def read_presets(path: str, flags: Mapping[str, Any]) -> list[Preset]:
    """`flags` are the command line's options, which hold where a file says nothing."""
    presets: dict[str, Preset] = {}
    for file in _files(Path(os.path.expanduser(path))):
        sections = _sections(file)
        common = [one for one in sections if one.name == _EVERY_MODEL]
        if len(common) > 1:
            raise InputError(f"{common[1].where}: [*] is already at {common[0].where}")
        shared = _read_section(common[0], file.parent) if common else {}
        for section in sections:
            if earlier := presets.get(section.name):
                raise InputError(f"{section.where}: [{section.name}] is already at {earlier.where}")
            if section.name != _EVERY_MODEL:
                entries = shared | _read_section(section, file.parent)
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


def file_states(path: str) -> list[tuple[Path, str]]:
    """What changes when a preset file does, comes or goes."""
    try:
        return [(one, file_state(one.stat())) for one in _files(Path(os.path.expanduser(path)))]
    except (OSError, InputError):
        return []


def _preset(section: _Section, entries: dict[str, Setting], flags: Mapping[str, Any]) -> Preset:
    if "model" not in entries:
        raise InputError(f"{section.where}: [{section.name}] needs a line model = FILE")
    options = {**flags, **{name: entry.value for name, entry in entries.items()}}
    sampling = pick(options, SamplingParams.options())
    is_first = options.pop(_FIRST, False)
    try:
        params = ContextParams.of(**{k: v for k, v in options.items() if k not in sampling})
        sampling = pick(SamplingParams.of(**sampling).as_options(), sampling)
    except InputError as error:
        at_fault = error.options if isinstance(error, OptionError) else ()
        for entry in pick(entries, at_fault).values():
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
    """The place and the text of each line that is neither empty nor a comment."""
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
    sections = [_Section(file.stem, f"{file}:1", [])]
    for where, line in _lines(file):
        if header := re.fullmatch(r"\[(.*?)\]" + _COMMENT, line):
            sections.append(_Section(header[1].strip(), where, []))
            continue
        key, equals, text = (part.strip() for part in line.partition("="))
        if not (equals and key) or key.startswith("["):
            raise InputError(f"{where}: expected [ALIAS] or KEY = VALUE, not {line[:80]!r}")
        value = _unquoted(text, where)
        if key != "version" or len(sections) > 1:
            sections[-1].settings.append(Setting(key, value, where))
        elif value != "1":
            raise InputError(f"{where}: this release reads presets of version 1, not {text!r}")
    if not sections[0].settings:
        del sections[0]
    elif len(sections) > 1:
        where = sections[0].settings[0].where
        raise InputError(f"{where}: this key is in no section. Put it under [*] for every model.")
    for section in sections:
        if not (0 < len(section.name) <= MAX_ALIAS and section.name.isprintable()):
            raise InputError(f"{section.where}: an alias is 1 to {MAX_ALIAS} printable characters")
    return sections


def _unquoted(text: str, where: str) -> str:
    if not text.startswith('"'):
        return re.sub(r"(^|\s)[;#].*", "", text).rstrip()
    if not (quoted := re.fullmatch(r'("(?:[^"\\]|\\.)*")' + _COMMENT, text)):
        raise InputError(f"{where}: a quoted value must end with its closing quote")
    try:
        return str(json.loads(quoted[1]))
    except ValueError:
        raise InputError(f"{where}: between quotes, write a backslash twice") from None


def _read_section(section: _Section, folder: Path) -> dict[str, Setting]:
    entries = read_settings(section.settings, _OPTIONS, partial(_as_flag, folder))
    for name, entry in entries.items():
        if name in _OF_THE_PROCESS:
            problem = "cannot differ between models; give it on the command line"
            raise InputError(f"{entry.where}: {flag(name)} {problem}")
    return entries


def _as_flag(folder: Path, option: Option, text: str) -> Any:
    """A value as its flag would give it. A file may lie beside the preset."""
    if not text:
        raise InputError("it has no value. Put one that starts with # in quotes.")
    if option.kind is Kind.SCALED:
        text, scale = without_scale(text)
        return [_as_flag(folder, replace(option, kind=Kind.MODEL, repeats=False), text) + scale]
    if option.repeats:
        return [text]
    if option.kind is Kind.SWITCH:
        if text.lower() not in _SWITCHES:
            raise InputError(f"it is true or false, not {text[:80]!r}")
        return _SWITCHES[text.lower()]
    if option.kind not in (Kind.PATH, Kind.MODEL):
        return text
    path = os.path.expanduser(text)
    beside = os.path.join(folder, path)
    is_beside = os.path.exists(beside) or (path.endswith(".gguf") and not os.path.exists(path))
    return beside if is_beside else path
