"""Which device a rank takes. The hosts here only list devices, and compute nothing."""

import json
import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cli.ctl import make_parser
from cli.program import run_command
from pipeline import ContextParams, InputError, Ring
from pipeline.errors import DeviceError
from pipeline.kernels import gpus, torch_ops
from pipeline.kernels.gpu.device import DeviceInfo
from pipeline.kernels.torch_ops.devices import TorchHost
from pipeline.system.gpus import likely_hosts
from tests.in_process import TOKENS, Model, expected, saved
from tests.processes import GREEDY

GIB = 1 << 30


def device(name, size=8, **more):
    return DeviceInfo(name, "a model", "a driver", name, size * GIB, **more)


POCL = device("opencl:2", 64, is_cpu=True, shares_memory=True)
INTEGRATED = device("opencl:0", 32, shares_memory=True)


@pytest.fixture
def machine(monkeypatch, caplog):
    """Give each host's devices. One that gets none lacks its extra."""
    caplog.set_level(logging.INFO, "pipeline")

    def has(open_device=None, **hosts):
        def module(name):
            def devices():
                if name not in hosts:
                    raise InputError(f"install pipeline-run[{name}]")
                return hosts[name]

            def opened(at):
                return SimpleNamespace(info=next(d for d in devices() if d.name == f"{name}:{at}"))

            return SimpleNamespace(devices=devices, open_device=open_device or opened)

        monkeypatch.delenv(gpus.NO_GPU_VARIABLE, raising=False)
        monkeypatch.setattr(gpus, "host_module", module)
        monkeypatch.setattr(gpus, "likely_hosts", lambda: ["cuda", "opencl"])

    return has


def new_rank(**flags):
    """Its GPU, which stays taken for as long as it is held."""
    gpus._open.cache_clear()
    return gpus.gpu_of(ContextParams(model="m", **flags))


def taken(**flags):
    return (gpu := new_rank(**flags)) and gpu.info.name


def test_auto_takes_the_best_real_gpu(machine, monkeypatch):
    machine(cuda=[device("cuda:0"), device("cuda:1", 24)], opencl=[INTEGRATED, POCL])
    assert (taken(), taken(device="cuda:0"), taken(device="opencl")) == (
        "cuda:1",
        "cuda:0",
        "opencl:0",
    )
    assert taken(device="cpu") is taken(backend="native") is taken(backend="torch") is None
    machine(cuda=[], opencl=[INTEGRATED, device("opencl:1"), POCL])
    assert taken() == "opencl:1"
    monkeypatch.setenv(gpus.NO_GPU_VARIABLE, "1")
    assert taken() is None
    machine(cuda=[], opencl=[POCL])
    assert (taken(), taken(device="opencl")) == (None, "opencl:2")


def test_one_line_names_the_extra_and_a_named_device_must_be_there(machine, caplog):
    machine(opencl=[POCL])
    assert taken() is None
    assert ["pipeline-run[cuda]" in line for line in caplog.messages] == [True]
    with pytest.raises(InputError, match=r"--device cuda: install pipeline-run\[cuda\]"):
        taken(device="cuda")
    with pytest.raises(InputError, match=r"opencl:7 is not there.* opencl:2 \(a model\)"):
        taken(device="opencl:7")


def test_a_gpu_that_does_not_open_is_named(machine, caplog):
    def refuse(index):
        raise DeviceError("cuda:0 is busy")

    machine(refuse, cuda=[device("cuda:0")])
    assert taken() is None
    assert "cuda:0 is busy; going on with the CPU" in caplog.text
    with pytest.raises(DeviceError, match="busy"):
        taken(device="cuda")


def test_each_rank_takes_the_gpu_with_the_fewest(machine):
    machine(cuda=[device(f"cuda:{at}") for at in range(3)])
    ranks = [new_rank(device="cuda:1"), new_rank(), new_rank(device="cuda"), new_rank(), new_rank()]
    assert [rank.info.name[-1] for rank in ranks] == list("10201")
    assert gpus.gpu_of(ContextParams(model="its draft")) is ranks[-1]
    del ranks[2]
    assert taken() == "cuda:2"


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's files")
@pytest.mark.parametrize(
    ("file", "hosts"),
    [("nvidia0", ["cuda", "opencl"]), ("dri/renderD128", ["opencl"]), ("dri/card0", [])],
)
def test_a_gpu_is_seen_by_its_files(tmp_path, file, hosts):
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev" / file).touch()
    assert likely_hosts(tmp_path) == hosts


def test_without_a_gpu_no_driver_is_loaded(launch, tiny):
    costly = "torch", *(f"pipeline.kernels.gpu.{name}" for name in ("cuda", "opencl", "ops"))
    setup = f"""import sys, pipeline.system.gpus
pipeline.system.gpus.likely_hosts = list
sys.modules |= dict.fromkeys({costly})"""
    run = launch("-m", tiny, *GREEDY, "-n", 1, "-ngl", 9, setup=setup, env={"PIPELINE_NO_GPU": ""})
    run.ends(0, "--gpu-layers changes nothing")


def test_ctl_lists_the_devices(machine, monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["pipeline-ctl", "devices", *flags])
        run_command(make_parser().parse_args())
        return capsys.readouterr().out

    machine(opencl=[INTEGRATED, POCL])
    found = json.loads(run("--json"))
    assert [one["name"] for one in found["devices"]] == ["cpu", "opencl:0", "opencl:2"]
    assert (found["auto"], [*found["unavailable"]]) == (["opencl:0"], ["cuda"])
    assert all(text in run() for text in ("integrated GPU", "takes opencl:0", "run[cuda]"))


@pytest.mark.parametrize(
    ("gpu_layers", "backend"), [(0, "native"), (2, "torch+native"), (3, "torch"), (99, "torch")]
)
def test_gpu_layers_divides_a_share_on_the_torch_ops(monkeypatch, gpu_layers, backend):
    on_cpu, names = torch_ops.TorchOps, []
    monkeypatch.setattr(TorchHost, "devices", lambda _: [device("cuda:0"), device("cuda:1")])
    monkeypatch.setattr(torch_ops, "TorchOps", lambda name, t: names.append(name) or on_cpu())
    model = Model(saved("qwen3", "gguf"), backend="torch", device="cuda:1", gpu_layers=gpu_layers)
    assert (names, model.shards[0].backend) == (["cuda:1"] * (gpu_layers > 0), backend)
    np.testing.assert_allclose(model.logits(), expected("qwen3"), atol=5e-4)


def test_mps_needs_no_backend_flag_and_is_planned_as_shared_memory(monkeypatch):
    """Torch is told that it has a Metal GPU, and the CPU does that GPU's work."""
    on_cpu, names = torch_ops.TorchOps, []
    for name in "is_built", "is_available":
        monkeypatch.setattr(torch.backends.mps, name, lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 8 * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 0)
    monkeypatch.setattr(torch_ops, "TorchOps", lambda name, t: names.append(name) or on_cpu())
    asked = {"temp": 0, "ignore_eos": True, "max_tokens": 1}
    with Ring(saved("qwen3"), device="mps", threads=1) as ring:
        assert ring.generate(TOKENS, **asked).tokens == [expected("qwen3")[-1].argmax()]
        assert (set(names), ring.ranks()[0].backend) == ({"mps"}, "torch")
    assert gpus.gpu_of(ring.params).info.shares_memory
