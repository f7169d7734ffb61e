"""The dump format, on layers so small that their bytes can be written down."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from pipeline.batch import Batch, Commit, Span
from pipeline.errors import StateError
from pipeline.kernels.choose import cpu_ops
from pipeline.kernels.interface import AttentionSpec, Norm, ScanSpec
from pipeline.model.state.layer import KVState, RecurrentState
from pipeline.model.state.sequences import Sequences
from tests.layer_dumps import dump_layer, load_layer


def sealed(text):
    data = bytes.fromhex(text) if isinstance(text, str) else text
    return data + struct.pack("<I", zlib.crc32(data))


# Version 1, which every later release must load. Both are 66 long, and committed up to 65.
PAGES = sealed(
    "5052535441544500 01000000 03000000 7061676573000000 6631360000000000"
    "01000000 02000000 00000000 02000000 00000000 00000000 00000000 00000000"
    "40000000 41000000 42000000"
    "003c 0040 0042 0044"  # position 64: the key (1, 2) and the value (3, 4)
    "0045 0046 0047 0048"
)
SCAN = sealed(
    "5052535441544500 01000000 04000000 7363616e00000000 6633320000000000"
    "02000000 01000000 01000000 02000000 01000000 04000000 00000000 00000000"
    "41000000 41000000 42000000"
    "0000803f 00000040"  # the memory, (1, 2)
    "0000003f 0000803f 000080bf 00000040"  # the convolution's last input: v, v, k, q
    "00004040 00008040"  # the input row at 65
)
DUMPS = {3: PAGES, 4: SCAN}


def load(sequences, sequence):
    return [load_layer(sequences, sequence, layer, data) for layer, data in DUMPS.items()]


def dumped(sequences, sequence):
    return {layer: dump_layer(sequences, sequence, layer) for layer in DUMPS}


class Layers:
    def __init__(self, backend="native", **changes):
        self.ops = ops = cpu_ops(backend, 1)

        def array(values):
            return ops.upload(np.array(values, np.float32))

        self.attention = AttentionSpec(1, 1, 2, 1.0, 2, "f16")._replace(**changes)
        self.scan = ScanSpec(
            "mamba", 1, 1, 1, 2, 2, False, array([[1, 2, 3, 4], [4, 3, 2, 1]]), None, array([0]),
            array([-1]), array([1]), Norm(array([1, 1]), 1e-6),
        )  # fmt: skip
        self.sequences = Sequences(range(3, 5), self._new)

    def _new(self):
        def project(x):
            return self.ops.upload(np.tile(self.ops.download(x), 4)[:, :7].copy())

        pages, scans = self.ops.page_pool(self.attention), self.ops.scan_pool(self.scan)
        return [KVState(pages), RecurrentState(self.ops, scans, 2, project)]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_version_1_loads_means_what_it_did_and_dumps_the_same(backend):
    layers = Layers(backend)
    ops, sequences = layers.ops, layers.sequences
    assert load(sequences, 0) == [66, 66]
    assert dumped(sequences, 0) == DUMPS

    span = Span(0, 65, 1, 1)
    [[pages, scan]] = sequences.begin(Batch(0, (span,)))
    qkv = ops.upload(np.array([[1, -1, 0, 1, 1, 1]], np.float32))  # both keys score -1
    mixed = ops.attend(qkv, layers.attention, None, [pages.claim(span, False)])
    np.testing.assert_allclose(ops.download(mixed), [[2, 2.5]], rtol=1e-5)
    rows = ops.upload(np.array([[1, 1, 0, 0, 0, 0, 0]], np.float32))
    scanned = ops.download(ops.scan(rows, layers.scan, [scan.claim(span, False)]))
    convolved = np.array([0.5, 1, -1, 2]) * [1, 2, 3, 4]
    *v, k, q = convolved / (1 + np.exp(-convolved))
    y = q * (np.array([1, 2]) / 2 + k * np.log(2) * np.array(v)) + v
    np.testing.assert_allclose(scanned, [y / np.sqrt(np.mean(y * y))], rtol=1e-4)


def changed(dump, offset, value):
    field = struct.pack("<I", value) if isinstance(value, int) else value
    return sealed(dump[:offset] + field + dump[offset + len(field) : -4])


@pytest.mark.parametrize(
    ("layer", "data", "cause"),
    [
        (3, b"", "cut short"),
        (3, b"GGUF" + PAGES[4:], "something else"),
        (3, PAGES[:-1], "15 bytes of values"),
        (4, SCAN[:90] + b"\1" + SCAN[91:], "damaged"),
        (3, changed(PAGES, 8, 2), "version 2"),
        (3, SCAN, "that of layer 4"),
        (3, changed(SCAN, 12, 3), "kind 'scan'"),
        (3, changed(PAGES, 24, b"f32"), "cache type 'f32'"),
        (4, changed(SCAN, 36, 2**31), r"shape \(2, 2147483648"),
        (3, changed(PAGES, 64, 0), "impossible positions"),
        (4, changed(SCAN, 68, 67), "impossible positions"),
        (4, changed(SCAN, 72, 2**32 - 1), "impossible positions"),
        (3, changed(PAGES, 72, 2**20), "16 bytes of values"),
        (4, sealed(SCAN), "36 bytes of values"),
    ],
    ids=range(14),
)
def test_a_dump_that_does_not_fit_is_refused_before_anything_changes(layer, data, cause):
    sequences = Layers().sequences
    load(sequences, 0)
    tracemalloc.start()
    with pytest.raises(StateError, match=cause):
        load_layer(sequences, 1, layer, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert dumped(sequences, 0) == DUMPS


def test_a_loaded_sequence_keeps_its_commit():
    sequences = Layers().sequences
    load(sequences, 0)
    with pytest.raises(StateError, match="cannot go back to 64"):
        sequences.begin(Batch(0, (Span(0, 64, 1, 1),)))
    with pytest.raises(StateError, match="past its sequence's end at 66"):
        sequences.finish(Batch(0, (), commits=(Commit(0, 67),)))
    with pytest.raises(StateError, match="no byte 0 of sequence 1"):
        dumped(sequences, 1)
