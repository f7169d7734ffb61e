"""The planner on a real OpenCL device, with nothing stubbed."""

import pytest

from pipeline import ContextParams
from pipeline.cluster.plan.advice import advise
from pipeline.cluster.plan.machines import Speeds
from tests.in_process import saved

pytestmark = pytest.mark.slow


def test_each_device_is_measured_and_shared_memory_counts_once(pocl, tmp_path):
    options = {"quant": "q8_0", "device": pocl.info.name, "threads": 1, "cache_dir": str(tmp_path)}
    advice = advise(ContextParams.of(model=str(saved("llama")), **options))
    (machine,), (assignment,) = advice.machines, advice.choice.plan.assignments
    for figures in zip(machine.speeds, machine.gpu.speeds, Speeds(), strict=True):
        assert len(set(figures)) == 3  # the last is what the planner guesses if timing fails
    assert (machine.gpu.shares_memory, machine.all_memory) == (True, machine.memory)
    assert assignment.gpu_layers == 3
