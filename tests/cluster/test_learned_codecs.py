"""What a learned codec needs: dumps to fit on, codecs on arrays, and its file on every rank."""

import hashlib

import numpy as np
import pytest
import torch
import transformers

import pipeline
from pipeline import ContextParams, InputError, Ring, WireError, read_dumps
from pipeline.comm.codecs import calibration, datatypes
from pipeline.comm.codecs.payloads import CODECS
from tests.codec_registry import own_registry
from tests.processes import free_peers

GREEDY = {"temp": 0, "max_tokens": 4, "ignore_eos": True}
PROMPT = list(range(3, 23))
X = np.random.default_rng(0).standard_normal((3, 256), np.float32)
PLUGIN = """
import numpy as np
import pipeline

def mean(context):
    return np.frombuffer(context.options["mean"] or bytes(4), "<f4")[-context.width :]

def encode(x, context):
    return pipeline.encode(x - mean(context), "q4_0")

def decode(payload, context):
    return pipeline.decode(payload, "q4_0", context.rows, context.width) + mean(context)

pipeline.register_codec("centred", encode, decode, options={"mean": pipeline.CodecOption(b"")})
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "centred.py").write_text(PLUGIN)
    with own_registry():
        datatypes.load_plugins([path])
        yield path


@pytest.mark.parametrize("name", CODECS)
def test_the_public_functions_give_what_the_wire_does(name):
    payload = pipeline.encode(X.astype(np.float64), name, sparse_percentage=25)
    assert payload == CODECS[name].encode(X, pipeline.CommParams(sparse_percentage=25))
    assert np.abs(pipeline.decode(payload, name, *X.shape) - X).mean() < 0.5
    with pytest.raises(WireError):
        pipeline.decode(payload[:-1], name, *X.shape)


@pytest.mark.parametrize(
    ("x", "datatype", "cause"),
    [
        (X[0], "f16", "rows, width"),
        (X[:0], "f16", "0 rows"),
        (X.astype(int), "f16", "must be floats"),
        (np.full((1, 2), 1e300), "f16", "finite"),
        (X, "shaped", "needs statistics"),
        (X, "auto", "one fixed datatype"),
        (X, "f16/f32", "one fixed datatype"),
        (X, "rot5", "is not one of"),
    ],
)
def test_what_cannot_be_encoded_is_refused(x, datatype, cause):
    with pytest.raises(InputError, match=cause):
        pipeline.encode(x, datatype)


def test_shaped_gains_from_the_statistics_that_it_is_given():
    rng = np.random.default_rng(0)
    sample, x = np.split(rng.normal(4 * rng.standard_normal(256), 1, (204, 256)), [200])
    errors = {}
    for name, how in (
        ("rot3", {}),
        ("shaped:bits=3", {"statistics": pipeline.fit_statistics(sample)}),
    ):
        payload = pipeline.encode(x, name, **how)
        errors[name] = np.std(pipeline.decode(payload, name, *x.shape, **how) - x)
    assert 8 * len(payload) == 3 * x.size
    assert errors["shaped:bits=3"] < errors["rot3"] / 2


def test_a_datatype_pins_its_files_content(plugin, tmp_path):
    file, texts = tmp_path / "mean.f32", []
    for offset in (50, 0):
        file.write_bytes(np.full(256 + offset, offset, "<f4").tobytes())
        options = {"comm_datatype": "centred:mean=mean.f32", "comm_calibration": file}
        texts.append(ContextParams.of(model="m", local=2, **options).comm.datatype)
    errors = [
        np.abs(pipeline.decode(pipeline.encode(X + 50, text), text, *X.shape) - 50 - X).max()
        for text in [*texts, "centred"]
    ]
    assert errors[0] < 0.5 < errors[1] == errors[2]
    with pytest.raises(InputError, match="give its path to --comm-calibration"):
        pipeline.encode(X, "centred:mean=centred.py")
    with pytest.raises(WireError, match="is not here"):
        pipeline.encode(X, f"centred:mean=mean.f32@{'0' * 16}")


def test_a_file_is_bounded_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_BYTES", 8)
    monkeypatch.setattr(calibration, "_received", {})
    for name, size in {"big": 9, "empty": 0}.items():
        (tmp_path / name).write_bytes(bytes(size))
    for name, cause in {"big": "1 byte to", "empty": "1 byte to", "absent": "cannot read"}.items():
        with pytest.raises(InputError, match=cause):
            calibration.load([tmp_path / name])
    names = [f"{n}@{hashlib.sha256(b'abcd').hexdigest()[:16]}" for n in range(9)]
    for size, offset, piece, cause in [
        (9, 0, b"", "cannot be"),
        (4, 2, b"cd", "out of place"),
        (4, 0, b"abcde", "out of place"),
        (4, 0, b"abce", "other content"),
    ]:
        with pytest.raises(WireError, match=cause):
            calibration.receive(names[0], size, offset, piece)
    for name in names:
        assert [calibration.receive(name, 4, *one) for one in [(0, b"ab"), (2, b"cd")]] == [2, 4]
    assert (calibration.receive(names[1], 4, 0, b""), calibration.content(names[1])) == (4, b"abcd")
    with pytest.raises(InputError, match="is not here"):
        calibration.content(names[0])


@pytest.mark.slow
def test_the_heads_file_reaches_ranks_that_lack_it(launch, tiny, plugin, tmp_path):
    floats = np.random.default_rng(0).standard_normal(calibration.PIECE_BYTES // 2 + 7, np.float32)
    (file := tmp_path / "mean.f32").write_bytes(floats.tobytes())
    peers, datatype, dump = free_peers(3), "centred:mean=mean.f32", tmp_path / "dump"
    options = {"comm_datatype": datatype, "comm_calibration": file, "dump_folder": dump}
    ring = Ring(tiny, peers=peers, threads=1, **options)
    for rank in (1, 2):
        launch.rank(tiny, rank, peers, "--comm-plugin", plugin, "--dump-folder", dump)
    with ring:
        ring.generate(PROMPT, **GREEDY)
    sent, received = read_dumps(dump), read_dumps(dump, "recv")
    for cut in list(sent)[:2]:
        x = sent[cut].values
        expected = pipeline.decode(pipeline.encode(x, datatype), datatype, *x.shape)
        assert np.array_equal(received[cut].values, expected)
        assert sent[cut].ids is None


@pytest.mark.parametrize(
    "ring", [{}, pytest.param({"local": 2, "link": "1gbit"}, marks=pytest.mark.slow)]
)
def test_any_layers_are_dumped_with_their_tokens(tiny, alone, tmp_path, ring):
    options = {"dump_folder": tmp_path, "dump_layers": "0,2-6:2,7", "dump_tokens": True}
    with Ring(tiny, threads=1, chunk_size=8, **options, **ring) as made:
        done = made.generate(PROMPT, **GREEDY)
    assert done.logprobs == alone.generate(PROMPT, **GREEDY).logprobs
    tokens, layers = PROMPT + done.tokens[:-1], read_dumps(tmp_path, "layer")
    assert list(layers) == [0, 2, 4, 6, 7]
    last = layers.pop(7)
    assert (last.ids.tolist(), last.positions.tolist()) == (tokens[19:], [19, 20, 21, 22])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    with torch.no_grad():
        hidden = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    for layer, one in layers.items():
        assert (one.ids.tolist(), one.positions.tolist()) == (tokens, list(range(len(tokens))))
        expected = hidden[layer][0].numpy()
        assert np.abs(one.values - expected).max() < 0.01 * np.abs(expected).max()


def test_layers_that_cannot_be_dumped_are_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="has only 7 layers"):
        Ring(tiny, dump_folder=tmp_path, dump_layers=[8])
    with pytest.raises(InputError, match="--dump-tokens needs --dump-folder"):
        Ring(tiny, dump_tokens=True)
    params = {"model": "m", "dump_folder": "d"}
    assert ContextParams.of(**params, dump_layers="all").dumped_layers(3, {2}) == {0, 1, 3}
    with pytest.raises(InputError, match="share state"):
        ContextParams.of(**params, dump_layers=2).dumped_layers(3, {2})
