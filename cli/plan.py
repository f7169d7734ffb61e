"""pipeline-ctl plan: prints a plan, and reads and writes the file that describes machines.

docs/speed.md gives that file's format.
"""

import json
import tomllib
from argparse import Namespace
from bisect import bisect_right
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from pipeline import ContextParams
from pipeline.cluster.plan.advice import Advice, advise, advise_on
from pipeline.cluster.plan.choose import Choice
from pipeline.cluster.plan.groups import slowest_exchange
from pipeline.cluster.plan.layout import DEPTH, PROMPT, Part
from pipeline.cluster.plan.machines import Gpu, Links, Machine, Speeds
from pipeline.comm.probe import LinkSpeed
from pipeline.engine.image_feed import ImageEncoder, find_vision, room_on_head
from pipeline.engine.lifecycle.builder import first_that_fits
from pipeline.engine.speculative.drafters import draft_memory
from pipeline.errors import InputError
from pipeline.model.encoder.bert_files import encoders_memory
from pipeline.model.lora.fit import open_model
from pipeline.options import Converter, Option, number, read_table, shown_size, size, switch
from pipeline.params import MAX_RANKS
from pipeline.params.study import LinkShape
from pipeline.placement import Plan

from .bench_output import print_rich
from .text_files import read_text

VERSION = 1
_USUAL_LINK = "1gbit,0.2ms"
_OPS_PER_BYTE = 25  # about what a processor does in the time that it reads a byte
_WINDOWS_SHOWN = 3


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


def _links(advice: Advice) -> dict[str, LinkSpeed]:
    """The link out of each rank that has one."""
    plan = advice.choice.plan
    names = [plan.members[rank] for rank in plan.leaders]
    pairs = zip(names, [*names[1:], names[0]], strict=True)
    return {a: advice.links.between(a, b) for a, b in pairs if a != b}


def _exchanges(advice: Advice) -> dict[int, LinkSpeed]:
    """By rank, its group's slowest."""
    machines, groups = advice.choice.layout.machines, advice.choice.plan.groups()
    return {
        rank: slowest_exchange(machines[group.start : group.stop], advice.links)
        for group in groups
        for rank in group
        if len(group) > 1
    }


def _share(part: Part) -> float:
    share = part.assignment.share
    return share.weights[share.member] / sum(share.weights) if share else 1.0


def _choices(advice: Advice) -> list[tuple[int, Choice]]:
    """The plan and its alternative, each with the size of its groups."""
    both = filter(None, (advice.choice, advice.choice.other))
    return [(len(choice.plan.groups()[0]), choice) for choice in both]


def _needs(part: Part) -> int:
    return part.weights + part.cache + part.scratch


def _gpu_as_json(part: Part) -> dict[str, Any] | None:
    if not (gpu := part.machine.gpu):
        return None
    return {
        "layers": part.assignment.gpu_layers,
        "layers_with_experts": part.assignment.gpu_experts,
        "memory_bytes": part.on_gpu,
        "free_bytes": gpu.memory,
        "shares_memory": gpu.shares_memory,
        "memory_bytes_per_s": gpu.speeds.memory,
        "ops_per_s": gpu.speeds.compute,
    }


def _rates(speeds: Speeds) -> tuple[str, str]:
    return f"{speeds.memory / 1e9:,.1f} GB/s", f"{speeds.compute / 1e9:,.0f} GOP/s"


def _as_json(advice: Advice) -> dict[str, Any]:
    choice, links = advice.choice, _links(advice)
    layout, exchanges = choice.layout, _exchanges(advice)
    ranks = [
        {
            "rank": rank,
            "name": (name := part.machine.name),
            "layers": [[window.start, window.stop] for window in part.assignment.windows],
            "group": bisect_right(choice.plan.leaders, rank) - 1,
            "share": _share(part),
            "memory_bytes": _needs(part),
            "weight_bytes": part.weights,
            "cache_bytes": part.cache,
            "free_bytes": part.machine.all_memory,
            "weight_budget": part.assignment.weight_budget,
            "expert_budget": part.assignment.expert_budget,
            "disk_bytes_per_step": part.read,
            "step_s": part.step_s,
            "memory_bytes_per_s": part.machine.speeds.memory,
            "ops_per_s": part.machine.speeds.compute,
            "disk_bytes_per_s": part.machine.disk,
            "link": links[name]._asdict() if name in links else None,
            "exchange": exchanges[rank]._asdict() if rank in exchanges else None,
            "gpu": _gpu_as_json(part),
        }
        for rank, part in enumerate(layout.parts)
    ]
    return {
        "optimize": "throughput" if advice.goal.throughput else "latency",
        "streams": advice.goal.streams if advice.goal.throughput else 1,
        "context": choice.context,
        "context_that_fits": choice.context_that_fits,
        "laps": layout.laps,
        "prefill_tokens_per_s": layout.prefill_rate,
        "decode_tokens_per_s": layout.decode_rate,
        "choices": [
            {
                "tensor_parallel": size,
                "ranks": len(one.layout.parts),
                "prefill_tokens_per_s": one.layout.prefill_rate,
                "decode_tokens_per_s": one.layout.decode_rate,
            }
            for size, one in _choices(advice)
        ],
        "ranks": ranks,
        "left_out": [m.name for m in advice.machines if m.name not in choice.plan.members],
        "notes": list(choice.notes),
    }


def _windows(part: Part) -> str:
    windows = part.assignment.windows
    shown = [f"{w.start}-{w.stop - 1}" if len(w) > 1 else str(w.start) for w in windows]
    more = ["..."] if len(shown) > _WINDOWS_SHOWN else []
    share = f"{_share(part):.0%} of " if part.assignment.share else ""
    return f"{share}{len(part.assignment.layers)}: {', '.join(shown[:_WINDOWS_SHOWN] + more)}"


def _shown_link(link: LinkSpeed) -> str:
    return f"{link.bytes_per_s * 8e-6:,.1f} Mbit/s, {link.delay_s * 1e3:.2f} ms"


def _as_tables(advice: Advice) -> Group:
    choice, links = advice.choice, _links(advice)
    layout, exchanges = choice.layout, _exchanges(advice)
    plan = _table("Layers", "Weights", "Cache", "In all", "Free", "Read a step", "Step")
    machines = _table("Memory", "Compute", "Disk", "Link out")
    for rank, part in enumerate(layout.parts):
        machine, link = part.machine, links.get(part.machine.name)
        first = str(rank), Text(machine.name or "this machine")
        sizes = map(shown_size, (part.weights, part.cache, _needs(part), machine.all_memory))
        read = shown_size(part.read) if part.read else "-"
        plan.add_row(*first, _windows(part), *sizes, read, f"{part.step_s * 1e3:,.1f} ms")
        machines.add_row(
            *first,
            *_rates(machine.speeds),
            f"{machine.disk / 1e6:,.0f} MB/s",
            _shown_link(link) if link else "-",
        )
        if (exchange := exchanges.get(rank)) and part.assignment.follows:
            machines.add_row("", "its exchange", "", "", "", _shown_link(exchange))
        if gpu := machine.gpu:
            machines.add_row("", "its GPU", *_rates(gpu.speeds))
            sizes = map(shown_size, (part.on_gpu, gpu.memory))
            plan.add_row("", "of that, its GPU", str(part.assignment.gpu_layers), "", "", *sizes)
    streams = f" over {advice.goal.streams} streams" if advice.goal.throughput else ""
    laps = f" A token laps the ring {layout.laps} times." if layout.laps > 1 else ""
    summary = (
        f"\nPredicted: decode {layout.decode_rate:,.{2 if layout.decode_rate < 10 else 1}f} "
        f"tokens/s{streams} at a depth of {DEPTH}; prefill {layout.prefill_rate:,.1f} tokens/s "
        f"for {PROMPT} tokens.\nThe cache is counted for {choice.context:,} tokens.{laps}"
    )
    for members, other in _choices(advice)[1:]:
        summary += (
            f"\nWith --tensor-parallel {members} on {len(other.layout.parts)} ranks: decode "
            f"{other.layout.decode_rate:,.2f} tokens/s; prefill {other.layout.prefill_rate:,.1f}."
        )
    notes = [Text(f"Note: {note}") for note in choice.notes]
    return Group(machines, Text(), plan, Text(summary), *notes)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in "Rank", "Machine", *headings:
        words = heading in ("Machine", "Layers")
        table.add_column(heading, justify="left" if words else "right", overflow="fold")
    return table


def _as_a_head_would(params: ContextParams, fresh: bool) -> Advice:
    """With room for a draft layer and a vision tower, unless the model's own layers need it."""
    checkpoint, draft = open_model(params), draft_memory(params)
    vision = find_vision(checkpoint, params)
    tower = None if isinstance(vision, str) else ImageEncoder(vision, checkpoint.config, params)
    towers = [tower, None] if tower and tower.is_optional else [tower]
    drafts = [draft, 0] if draft and not params.draft_model else [draft]
    rooms = [room_on_head(size, one) for one in towers for size in drafts]
    encoders, advice = encoders_memory(params.encoder, params.quant), dict[int, Advice]()

    def propose(option: int) -> Plan:
        on_device, other = rooms[option]
        advice[option] = advise(params, fresh and not option, on_device, other + encoders)
        return advice[option].choice.plan

    return advice[first_that_fits(len(rooms), propose)]


def print_plan(flags: Namespace, options: dict[str, Any]) -> None:
    if flags.machines is None:
        advice = _as_a_head_would(ContextParams.of(**options), flags.fresh)
    else:
        machines, links = read_machines(flags.machines)
        advice = advise_on(ContextParams.of(**options, local=len(machines)), machines, links)
    if flags.describe:
        print(as_text(advice.machines, advice.links))
    elif flags.json:
        print(json.dumps(_as_json(advice)))
    else:
        print_rich(_as_tables(advice))
