"""A prompt with images, with the tower and the layers on PoCL."""

import pytest

from pipeline import Ring
from pipeline.errors import DeviceError
from pipeline.kernels.gpu.ops import GpuOps
from pipeline.model.vision import Vision
from tests.engine.test_images import CHAT, SAMPLED, alone, outcome
from tests.image_chats import seeing

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("variant", "fails"), [("gemma3", False), ("qwen3-vl", True)])
def test_the_reply_is_the_cpus(variant, fails, on_pocl, tmp_path_factory, monkeypatch):
    def tower(self, ops, *more, load=Vision.tower):
        on_gpu.append(isinstance(ops, GpuOps))
        if fails and on_gpu[-1]:
            raise DeviceError("out of memory")
        return load(self, ops, *more)

    folder, on_gpu = seeing(variant, tmp_path_factory)[0], []
    [expected] = alone(folder, CHAT)
    monkeypatch.setattr(Vision, "tower", tower)
    with Ring(folder, device=on_pocl, gpu_layers=4, threads=1, draft="none") as ring:
        assert outcome(ring.generate(CHAT, **SAMPLED)) == outcome(expected)
    assert on_gpu == ([True, False] if fails else [True])
