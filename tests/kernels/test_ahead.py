"""Attention in which the rows of an image also see its later rows."""

import numpy as np
import pytest

from pipeline.kernels.interface import Run
from pipeline.kernels.native import NativeOps
from pipeline.kernels.torch_ops import TorchOps
from tests.kernels.test_native_attention import Sequence

LENGTH, IMAGES = 560, (range(3, 9), range(60, 150), range(500, 530))


def attended(ops, cuts, window, images=IMAGES):
    sequence, ahead = Sequence(ops, LENGTH, 4, 2, 16, window, "f32"), np.zeros((LENGTH, 1), "f4")
    for image in images:
        ahead[image, 0] = np.arange(len(image))[::-1]
    pool, pieces = ops.page_pool(sequence.spec), []
    sequence.pages = [pool.new() for _ in sequence.pages]
    for start, stop in zip([0, *cuts], [*cuts, LENGTH], strict=True):
        qkv, rotation, own = (
            ops.upload(one[start:stop]) for one in (sequence.qkv, sequence.rotation, ahead)
        )
        [plan] = ops.plan([[Run(sequence.pages, start, stop - start)]])
        pieces.append(
            ops.download(ops.attend(qkv, sequence.spec, rotation, plan, ahead=own)).copy()
        )
    return np.concatenate(pieces)


@pytest.mark.parametrize("window", [0, 40])
def test_only_the_rows_of_images_change_and_no_cut_between_images_does(window):
    whole = attended(NativeOps(1), [], window)
    np.testing.assert_allclose(whole, attended(TorchOps(), [], window), atol=2e-5)
    assert np.array_equal(attended(NativeOps(7), [3, 9, 59, 150, 500, 531], window), whole)
    changed = (whole != attended(NativeOps(1), [], window, ())).any(axis=1)
    assert np.flatnonzero(changed).tolist() == [row for one in IMAGES for row in one[:-1]]
