import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.model.files.blob import Blob
from pipeline.model.files.gguf_model import parse_gguf
from tests.tiny_models import read_gguf


def write(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def everything(writer):
    writer.add_custom_alignment(64)
    for kind in ("uint8", "uint16", "uint32", "uint64"):
        getattr(writer, f"add_{kind}")(kind, int(np.iinfo(kind).max))
    for kind in ("int8", "int16", "int32", "int64"):
        getattr(writer, f"add_{kind}")(kind, int(np.iinfo(kind).min))
    writer.add_float32("float32", 0.5)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("string", "héllo")
    writer.add_array("strings", ["a", "", "猫"])
    writer.add_array("floats", [1.5, -2.0])
    writer.add_array("flags", [True, False])
    writer.add_tensor("vector", np.arange(5, dtype=np.float32))
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("matrix", gguf.quantize(np.ones((16, 64), np.float32), kind), raw_dtype=kind)


@pytest.fixture
def sample(tmp_path):
    return write(tmp_path / "sample.gguf", everything)


def parse(data):
    def read(offset, count):
        assert offset + count <= len(data)
        return bytes(data[offset : offset + count])

    return parse_gguf(Blob("sample", len(data), read))


def test_it_reads_what_gguf_py_reads(sample):
    ours, theirs = read_gguf(sample), gguf.GGUFReader(sample)
    fields = {key: field for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert dict(ours.metadata) == {key: field.contents() for key, field in fields.items()}
    assert {
        name: (t.type, t.shape[::-1], t.offset, t.size) for name, t in ours.tensors.items()
    } == {
        t.name: (t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    }


def test_a_vocabulary_is_decoded_only_when_asked_for(tmp_path):
    tokens = [f"token {number}" for number in range(60_000)] + ["long" * 20_000, "last"]
    path = write(tmp_path / "vocabulary.gguf", lambda writer: writer.add_token_list(tokens))
    tracemalloc.start()
    file = read_gguf(path)
    assert "tokenizer.ggml.tokens" in file.metadata
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert file.tensors == {}
    assert file.metadata["tokenizer.ggml.tokens"] == tokens


def test_a_file_cut_off_anywhere_is_refused(sample):
    data = sample.read_bytes()
    for size in range(4, len(data)):
        with pytest.raises(InputError, match="cut off"):
            parse(data[:size])


def test_no_damaged_byte_escapes_as_another_error(sample):
    data, refused = sample.read_bytes(), 0
    for position in range(read_gguf(sample).tensors["vector"].offset):
        for value in (0, 9, 0x7F, 0xFF):
            try:
                dict(parse(data[:position] + bytes([value]) + data[position + 1 :]).metadata)
            except InputError:
                refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "cut off or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "not a GGUF file"),
    ],
)
def test_what_cannot_be_read_is_named(start, message):
    with pytest.raises(InputError, match=message):
        parse(start)
