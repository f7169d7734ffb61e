"""A file that describes machines, for pipeline-ctl plan. docs/speed.md gives the format."""

import json
import tomllib
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from pipeline.bench.link import LinkShape
from pipeline.cluster.plan.machines import Gpu, Links, Machine, Speeds
from pipeline.comm.probe import LinkSpeed
from pipeline.errors import InputError
from pipeline.options import Converter, Option, number, read_table, size, switch
from pipeline.params import MAX_RANKS

from .text_files import read_text

VERSION = 1
_USUAL_LINK = "1gbit,0.2ms"
_OPS_PER_BYTE = 25  # about what a processor does in the time that it reads a byte


def _name(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 300 or not value.isprintable():
        raise InputError(f"{value!r:.80} is not a name in quotes")
    return value


def _link(value: Any) -> LinkSpeed:
    shape = LinkShape.parse(str(value))
    return LinkSpeed(shape.bits_per_s / 8, shape.delay_s)


def _rate(value: Any) -> float:
    return float(size(str(value).removesuffix("/s")))


def _tables(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise InputError("each needs a heading in double brackets, such as [[machine]]")
    return value


def _version(value: Any) -> int:
    if value != VERSION:
        raise InputError(f"it is {value!r:.20}, and this release reads {VERSION}")
    return VERSION


_TOP: dict[str, Converter] = {
    "version": _version,
    "link": _link,
    "machine": _tables,
    "path": _tables,
}
_PATH: dict[str, Converter] = {"from": _name, "to": _name, "link": _link}
_DEVICE: dict[str, Converter] = {
    "memory": size,
    "memory_rate": _rate,
    "gops": number(1e-3, 1e8),
    "layer_us": number(0, 1e7),
}
_NEEDED = ("memory", "memory_rate")
_GPU = _DEVICE | {"shares_memory": switch}
_MACHINE: dict[str, Converter] = {
    "name": _name,
    **_DEVICE,
    "disk_rate": _rate,
    "link": _link,
    "host": _name,
    "gpu": lambda table: table,
}


def _fields(table: Any, known: dict[str, Converter], needed: Sequence[str], where: str) -> Any:
    values = read_table(table, where, {key: Option(convert) for key, convert in known.items()})
    if lacking := [key for key in needed if key not in values]:
        raise InputError(f"{where} lacks {' and '.join(lacking)}")
    return values


def _speeds(given: dict[str, Any]) -> Speeds:
    rate = given["memory_rate"]
    speeds = Speeds(rate, given["gops"] * 1e9 if "gops" in given else _OPS_PER_BYTE * rate)
    return speeds._replace(layer_s=given["layer_us"] / 1e6) if "layer_us" in given else speeds


def _device_lines(memory: int, speeds: Speeds) -> list[str]:
    return [
        f'memory = "{max(memory >> 20, 1)}MiB"',
        f'memory_rate = "{max(speeds.memory / 1e6, 1):.0f}MB/s"',
        f"gops = {speeds.compute / 1e9:.3f}",
        f"layer_us = {speeds.layer_s * 1e6:.0f}",
    ]


def read_machines(path: str) -> tuple[list[Machine], Links]:
    """The machines, of which the first is the head, and the links between them."""
    text = read_text(path)
    try:
        document = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is neither TOML nor JSON: {error}") from None
    top = _fields(document, _TOP, ["machine"], path)
    if not 0 < len(top["machine"]) <= MAX_RANKS:
        raise InputError(f"{path} has {len(top['machine'])} machines; a ring has 1 to {MAX_RANKS}")

    machines, own = [], dict[str, LinkSpeed]()
    for count, table in enumerate(top["machine"], start=1):
        where = f"machine {count} of {path}"
        given = _fields(table, _MACHINE, _NEEDED, where)
        name, host = given.get("name", str(count)), given.get("host", "")
        if name in own:
            raise InputError(f"{path} has two machines named {name}")
        own[name] = given.get("link") or top.get("link") or _link(_USUAL_LINK)
        disk, gpu = given.get("disk_rate", Machine.disk), None
        if "gpu" in given:
            device = _fields(given["gpu"], _GPU, _NEEDED, f"{where}, gpu")
            gpu = Gpu(device["memory"], _speeds(device), device.get("shares_memory", False))
        machines.append(Machine(name, given["memory"], _speeds(given), disk, drive=host, gpu=gpu))

    known = {
        (a, b): LinkSpeed(
            min(own[a].bytes_per_s, own[b].bytes_per_s), max(own[a].delay_s, own[b].delay_s)
        )
        for a, b in permutations(own, 2)
    }
    paths = {}
    for count, table in enumerate(top.get("path", ()), start=1):
        given = _fields(table, _PATH, list(_PATH), f"path {count} of {path}")
        if (given["from"], given["to"]) not in known:
            raise InputError(f"path {count} of {path} does not join two of {', '.join(own)}")
        paths[given["from"], given["to"]] = given["link"]
    known |= {(b, a): link for (a, b), link in paths.items()} | paths
    return machines, Links(machines[0].name, known)


def as_text(machines: Sequence[Machine], links: Links) -> str:
    """The machines and their links as a file that `read_machines` reads."""
    lines = [f"version = {VERSION}"]
    for machine in machines:
        lines += [
            "\n[[machine]]",
            f"name = {json.dumps(machine.name or 'head')}",
            *_device_lines(machine.memory, machine.speeds),
            f'disk_rate = "{max(machine.disk / 1e6, 0.1):.1f}MB/s"',
            *([f"host = {json.dumps(machine.drive)}"] if machine.drive else []),
        ]
        if gpu := machine.gpu:
            shares = f"shares_memory = {json.dumps(gpu.shares_memory)}"
            lines += ["\n[machine.gpu]", *_device_lines(gpu.memory, gpu.speeds), shares]
    for (sender, receiver), link in links.known.items():
        rate, delay = min(max(link.bytes_per_s * 8e-6, 0.01), 1e4), min(link.delay_s * 1e3, 2e3)
        lines += [
            "\n[[path]]",
            f"from = {json.dumps(sender or 'head')}",
            f"to = {json.dumps(receiver or 'head')}",
            f'link = "{rate:.2f}mbit,{delay:.3f}ms"',
        ]
    return "\n".join(lines)
