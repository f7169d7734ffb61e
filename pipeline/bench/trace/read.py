"""Reads a trace file. Anything may be in the file, so each field is checked before use."""

import json
import math
import os
import sys
from typing import Any, NamedTuple

from pipeline.comm.schema import printable
from pipeline.errors import InputError
from pipeline.params import MAX_RANKS
from pipeline.trace.recorder import Kind, Tally
from pipeline.trace.tracer import FORMAT, MAX_FILE_BYTES, OPENING, VERSION

_KINDS = {kind.value: kind for kind in Kind}
_DRAFTS = Tally._fields[1:]
_LARGEST = 1 << 53


class Event(NamedTuple):
    """A span of time that one rank spent on one batch."""

    rank: int
    kind: Kind
    start: float  # seconds from the first batch, on the head's clock
    end: float
    batch: int
    tokens: int
    phase: str
    size: int
    datatype: str


class RankInfo(NamedTuple):
    """What a trace says of one rank, beside its events."""

    layers: list[list[int]]
    complete: bool
    dropped_spans: int
    clock: dict[str, float] | None


class Trace(NamedTuple):
    """The checked contents of a trace file."""

    model: str
    state: str
    error: str
    stopped: str
    ranks: list[RankInfo]
    events: list[Event]
    drafts: dict[str, int]


def read_trace(path: str) -> Trace:
    content = _parse(path)
    about = content.get("otherData") if isinstance(content, dict) else None
    if not isinstance(about, dict) or about.get("format") != FORMAT:
        raise InputError(f"{path} is JSON, but not a trace that --trace wrote")
    try:
        if (version := _number(about, "version")) > VERSION:
            raise InputError(
                f"{path} is a trace of version {version}, and this release reads up to "
                f"{VERSION}: upgrade pipeline-run"
            )
        if not 0 < len(listed := _field(about, "ranks", list)) <= MAX_RANKS:
            raise _DamageError("'ranks'")
        ranks = [_rank(entry) for entry in listed]
        events = [one for one in _field(content, "traceEvents", list) if one is not None]
        for one in events:
            if isinstance(one, _DamageError):
                raise one
            if not isinstance(one, Event) or not 0 <= one.rank < len(ranks):
                raise _DamageError("an event's 'ph' or 'pid'")
        texts = {
            key: printable(_field(about, key, str))
            for key in ("model", "state", "error", "stopped")
        }
        counted = about.get("drafts", dict.fromkeys(_DRAFTS, 0))  # older traces have none
        drafts = {key: _number(counted, key) for key in _DRAFTS}
        return Trace(**texts, ranks=ranks, events=events, drafts=drafts)
    except _DamageError as error:
        raise InputError(f"{path} is damaged: {error} is missing or wrong") from None


class _DamageError(Exception):
    """Names a field that is missing or wrong."""


def _parse(path: str) -> Any:
    too_large = f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, which no trace is"
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise InputError(too_large)
            data = bytearray()  # a pipe has no size, so this is checked as it grows
            while len(data) <= MAX_FILE_BYTES and (piece := file.read(1 << 20)):
                data += piece
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(too_large)
    try:
        return json.loads(data, object_hook=_shrink)
    except (ValueError, RecursionError) as error:
        if data and OPENING.startswith(data[: len(OPENING)]):
            raise InputError(f"{path} is cut off or damaged: {error}") from None
        problem = "it is not JSON" if data else "it is empty"
        raise InputError(f"{path} is not a trace: {problem}") from None


def _shrink(record: dict[str, Any]) -> Any:
    """Events shrink as they are parsed, since a million dictionaries would take a gigabyte.

    Damage is returned and not raised: it may be only a later version, or another tool's trace.
    """
    if "ph" not in record:
        return record
    try:
        if record["ph"] != "X" or (kind := _KINDS.get(_field(record, "name", str))) is None:
            return None
        args, start = _field(record, "args", dict), _number(record, "ts", float)
        if (phase := _field(args, "phase", str)) not in ("prefill", "decode"):
            raise _DamageError("'phase'")
        return Event(
            _number(record, "pid") - 1,
            kind,
            start / 1e6,
            (start + _number(record, "dur", float)) / 1e6,
            _number(args, "batch"),
            _number(args, "tokens"),
            sys.intern(phase),
            _number(args, "bytes") if "bytes" in args else 0,
            sys.intern(printable(_field(args, "datatype", str))) if "datatype" in args else "",
        )
    except _DamageError as error:
        return error.with_traceback(None)


def _rank(entry: object) -> RankInfo:
    layers = _field(entry, "layers", list)
    if not all(type(pair) is list and list(map(type, pair)) == [int, int] for pair in layers):
        raise _DamageError("'layers'")
    clock = None
    if isinstance(entry, dict) and (given := entry.get("clock")) is not None:
        keys = ("offset_us", "drift_ppm", "uncertainty_us", "round_trips")
        clock = {key: _number(given, key, float, -_LARGEST) for key in keys}
    return RankInfo(layers, _field(entry, "complete", bool), _number(entry, "dropped_spans"), clock)


def _field(record: object, key: str, kind: type) -> Any:
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise _DamageError(repr(key))
    return value


def _number(record: object, key: str, kind: type = int, least: int = 0) -> Any:
    value = record.get(key, math.nan) if isinstance(record, dict) else math.nan
    if type(value) not in (int, kind) or not least <= value <= _LARGEST:
        raise _DamageError(repr(key))
    return value
