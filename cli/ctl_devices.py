"""pipeline-ctl devices: what --device can name on this machine."""

import argparse
import json
from typing import Any

from pipeline.errors import DeviceError, InputError
from pipeline.options import shown_size

from .ctl_info import shown
from .flags import Commands, new_command


def add_command(commands: Commands) -> None:
    about = "list this machine's devices, and those that --device auto would use"
    devices = new_command(commands, "devices", _devices, about)
    devices.add_argument("--json", action="store_true", help="print one JSON object")


def _find_devices() -> dict[str, Any]:
    # Imported late, so that --help and a bad flag need not wait for numpy.
    import psutil

    from pipeline.kernels.gpu.device import DeviceInfo
    from pipeline.kernels.gpus import HOSTS, auto_choices, host_module
    from pipeline.system.processes import usable_cores

    memory = psutil.virtual_memory().total
    devices = [DeviceInfo("cpu", f"{usable_cores()} cores", "", "", memory, True, True)]
    problems = {}
    for host in HOSTS:
        try:
            devices += host_module(host).devices()
        except (InputError, DeviceError) as error:
            problems[host] = str(error)
    auto = [one.name for one in auto_choices()[0]] or ["cpu"]
    return {"devices": [one._asdict() for one in devices], "auto": auto, "unavailable": problems}


def _devices(flags: argparse.Namespace) -> None:
    found = _find_devices()
    if flags.json:
        print(json.dumps(found))
        return
    rows = [("Device", "Kind", "Memory", "Model", "Driver")]
    for one in found["devices"]:
        kind = "CPU" if one["is_cpu"] else "integrated GPU" if one["shares_memory"] else "GPU"
        words = shown(one["model"]), shown(one["driver"])
        rows.append((one["name"], kind, shown_size(one["memory"]), *words))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"\n--device auto takes {', then '.join(found['auto'])}")
    for host, problem in found["unavailable"].items():
        print(f"No {host} device: {shown(problem)}")
