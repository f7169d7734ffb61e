"""Views of stored tensors equal numpy's, for any range of rows."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.model.files.tensor import Tensor, stacked

VALUES = np.random.default_rng(0).standard_normal((3, 600, 32), np.float32)


def stored(values, kind, reads=None):
    """The tensor, and the values that survive its type."""
    code = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(values.reshape(-1, values.shape[-1]), code).view(np.uint8)

    def read(start, stop):
        if reads is not None:
            reads.append(stop - start)
        return data[start:stop]

    return Tensor("t", kind, values.shape, read), gguf.dequantize(data, code).reshape(values.shape)


STACKS = {kind: [stored(matrix, kind) for matrix in VALUES] for kind in ("F32", "BF16", "Q4_0")}


@given(st.sampled_from(list(STACKS)), st.data())
def test_any_chain_of_views(kind, data):
    tensors, matrices = zip(*STACKS[kind], strict=True)
    tensor, values = stacked(*tensors), np.stack(matrices)
    steps = data.draw(st.lists(st.sampled_from(["rows", "columns", "transposed"]), max_size=3))
    for step in steps:
        if step == "transposed":
            tensor, values = tensor.transposed(), values.swapaxes(1, 2)
        else:
            axis = 1 if step == "rows" else 2
            of = values.shape[axis]
            index = data.draw(st.lists(st.integers(0, of - 1), min_size=1, max_size=9))
            tensor, values = getattr(tensor, step)(index, of), values.take(index, axis)
    widened = kind == "Q4_0" and bool(set(steps) - {"rows"})
    assert (tensor.type, tensor.widened) == ("F32" if widened else kind, widened)
    assert tensor.shape == values.shape
    start = data.draw(st.integers(0, tensor.height - 1))
    stop = data.draw(st.integers(start + 1, tensor.height))
    wanted = values.reshape(tensor.height, -1)[start:stop]
    np.testing.assert_array_equal(tensor.read_floats(start, stop), wanted)


def test_a_slice_of_a_stack_reads_only_its_own_rows():
    reads = []
    stored(VALUES, "Q8_0", reads)[0].rows(range(300, 600), 600).read_rows(290, 320)
    assert reads == [10, 20]


def test_tensors_that_do_not_fit_are_refused():
    (plain, _), (quantised, _) = STACKS["F32"][0], STACKS["Q4_0"][0]
    for attempt, message in [
        (lambda: plain.rows(range(2**40), 2**41), "config implies 2199023255552 rows"),
        (lambda: plain.columns(range(8)), "config implies 8 columns"),
        (lambda: plain.fitted((32, 600)), r"\[600, 32\], but the config implies \[32, 600\]"),
        (lambda: plain.mapped(lambda values: values.reshape(7, 7)), "has the shape"),
        (lambda: stacked(plain, plain.transposed()), "has the shape"),
        (lambda: stacked(plain, quantised), "one type"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()
