"""pipeline-ctl status: what runs on this machine, and on those that the flags lead to."""

import json
from collections.abc import Sequence

from msgspec import to_builtins

from pipeline import ContextParams
from pipeline.cluster.protocol import ControlTag, MachineStatus, ProcessStatus
from pipeline.comm.schema import Body, printable
from pipeline.options import shown_size
from pipeline.placement import shown_layers

from .remote import addresses_of, ask_all
from .running import running
from .tables import aligned


def machine_rows(machines: Sequence[MachineStatus]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("MACHINE", "ADDRESS", "LAYERS", "DEVICE", "WEIGHTS", "STATE")]
    for one in machines:
        size = shown_size(one.weight_bytes) if one.weight_bytes else ""
        state = ": ".join(filter(None, (one.state.replace("_", " "), one.reason)))
        cells = one.name, one.address, shown_layers(one.layers), one.device, size, state
        rows.append(tuple(cell or "-" for cell in cells))
    return rows


def print_status(params: ContextParams, as_json: bool) -> int:
    found = {f"process {pid}": status for pid, status in running().items()}
    addresses = addresses_of(params)
    answers, has_failed = ask_all(params, addresses, ControlTag.STATUS, Body(), ProcessStatus)
    heads = {one.head for one in answers.values() if one.head} - {*addresses}
    answers |= ask_all(params, sorted(heads), ControlTag.STATUS, Body(), ProcessStatus)[0]
    here = [(one.role, one.machines[:1]) for one in found.values()]
    found |= {
        name: one for name, one in answers.items() if (one.role, one.machines[:1]) not in here
    }
    ordered = sorted(found.items(), key=lambda pair: pair[1].role != "head")
    if as_json:
        print(json.dumps({"processes": [{"where": at} | to_builtins(one) for at, one in ordered]}))
    elif not ordered:
        others = "" if addresses else " here. --discover or --peers asks other machines"
        print(f"Nothing is running{others}.")
    else:
        print("\n\n".join(_shown(*pair) for pair in ordered))
    return int(has_failed)


def _shown(where: str, status: ProcessStatus) -> str:
    weights = sum(one.weight_bytes for one in status.machines)
    model = status.model and f"{status.model}{f' ({shown_size(weights)})' if weights else ''}"
    facts = filter(None, (status.state.replace("_", " "), model, status.url, status.reason))
    lines = [printable(f"{status.role}, {where}: {', '.join(facts)}")]
    rows = aligned(machine_rows(status.machines)) if status.machines else []
    return "\n".join(lines + [f"  {row}" for row in rows])
