"""A plan as pipeline-ctl plan prints it."""

from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from pipeline.cluster.plan.advice import Advice
from pipeline.cluster.plan.layout import Part
from pipeline.cluster.plan.load import DEPTH, PROMPT
from pipeline.cluster.plan.machines import Speeds
from pipeline.comm.probe import LinkSpeed
from pipeline.options import shown_size

_WINDOWS_SHOWN = 3


def _links(advice: Advice) -> dict[str, LinkSpeed]:
    """The link out of each rank."""
    names = advice.choice.plan.members
    pairs = zip(names, [*names[1:], names[0]], strict=True)
    return {a: advice.links.between(a, b) for a, b in pairs if a != b}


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


def as_json(advice: Advice) -> dict[str, Any]:
    choice, links = advice.choice, _links(advice)
    layout = choice.layout
    ranks = [
        {
            "rank": rank,
            "name": (name := part.machine.name),
            "layers": [[window.start, window.stop] for window in part.assignment.windows],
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
            "link": links[name]._asdict() if links else None,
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
        "ranks": ranks,
        "left_out": [m.name for m in advice.machines if m.name not in choice.plan.members],
        "notes": list(choice.notes),
    }


def _windows(part: Part) -> str:
    windows = part.assignment.windows
    shown = [f"{w.start}-{w.stop - 1}" if len(w) > 1 else str(w.start) for w in windows]
    more = ["..."] if len(shown) > _WINDOWS_SHOWN else []
    return f"{len(part.assignment.layers)}: {', '.join(shown[:_WINDOWS_SHOWN] + more)}"


def as_tables(advice: Advice) -> Group:
    choice, links = advice.choice, _links(advice)
    layout = choice.layout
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
            f"{link.bytes_per_s * 8e-6:,.1f} Mbit/s, {link.delay_s * 1e3:.2f} ms" if link else "-",
        )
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
    notes = [Text(f"Note: {note}") for note in choice.notes]
    return Group(machines, Text(), plan, Text(summary), *notes)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in "Rank", "Machine", *headings:
        words = heading in ("Machine", "Layers")
        table.add_column(heading, justify="left" if words else "right", overflow="fold")
    return table
