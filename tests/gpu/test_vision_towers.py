"""Each kind of vision layer on PoCL gives the CPU's bits."""

import numpy as np
import pytest

from pipeline.kernels.choose import cpu_ops
from pipeline.kernels.gpu.ops import GpuOps
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.vision import open_vision
from tests import vision_models

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("variant", ["qwen3-vl", "gemma4-e", "mistral3"])
def test_a_tower_gives_the_same_rows(variant, pocl, tmp_path):
    folder = vision_models.save(variant, vision_models.build(variant), tmp_path)
    vision = open_vision(open_checkpoint(str(folder)), image_tokens=20)
    image = vision.prepare(vision_models.encoded(vision_models.picture()))
    got, wanted = (
        vision.tower(ops, "q8_0").encode(image) for ops in (GpuOps(pocl), cpu_ops("native", 1))
    )
    np.testing.assert_array_equal(got, wanted)
