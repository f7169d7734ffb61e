"""Datatype strings, and codecs of one's own without a ring."""

import sys

import numpy as np
import pytest

from cli.run import make_parser
from pipeline import CodecOption, CommParams, ContextParams, InputError, WireError, register_codec
from pipeline.comm.codecs.datatypes import BUILT_IN, is_sparse, load_plugins, names, per_link
from pipeline.comm.wire import pack, unpack
from tests.codec_registry import EXAMPLES, install_package, own_registry
from tests.processes import ROOT

X = np.random.default_rng(0).standard_normal((5, 33), dtype=np.float32)
REGISTERS = "import pipeline\npipeline.register_codec({!r}, print, print)\n"


@pytest.fixture(autouse=True)
def registry():
    with own_registry():
        yield


def raw(x, context):
    return x.tobytes()


def unraw(payload, context):
    return np.frombuffer(payload, np.float32).reshape(context.rows, context.width)


def through(x, datatype, **comm):
    return unpack(pack("t", {"x": x}, CommParams(datatype=datatype, **comm)))


def with_options():
    options = {
        "bits": CodecOption(4, low=2, high=8),
        "gain": CodecOption(1.0, low=0),
        "mode": CodecOption("Fast", choices=("Fast", "slow")),
        "tag": CodecOption("a"),
        "dither": CodecOption(False),
    }
    seen = []
    register_codec(
        "mine",
        lambda x, context: seen.append(context) or raw(x, context),
        lambda payload, context: seen.append(context) or unraw(payload, context),
        options=options,
    )
    return seen


@pytest.mark.parametrize(
    ("text", "ranks", "links"),
    [
        ("rot4", 1, ["f32"]),
        ("rot4", 2, ["rot4", "f32"]),
        ("auto", 3, ["auto", "auto", "f32"]),
        ("rot4/f16", 2, ["rot4", "f16"]),
        ("rot4/f16", 3, ["rot4", "f16", "f32"]),
        ("rot4/auto/bf16", 3, ["rot4", "auto", "bf16"]),
    ],
)
def test_each_link_gets_its_entry_and_the_hop_back_is_exact_unless_listed(text, ranks, links):
    assert per_link(text, ranks) == links


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_another_count_of_entries_is_refused(ranks):
    with pytest.raises(InputError, match="f16/f16/f16 has 3 types"):
        ContextParams.of(model="m", local=ranks, comm_datatype="f16/f16/f16")


def test_sparse_is_any_link_that_takes_the_percentage():
    register_codec("sparse2", raw, unraw)
    assert [name for name in names() if is_sparse(name)] == ["f32_sparsity", "sparse"]
    assert is_sparse("f16/sparse")


def test_options_are_typed_and_the_receiver_gets_the_senders_defaults():
    seen = with_options()
    comm = CommParams(datatype=" Mine : GAIN=2:dither=1")
    assert comm.datatype == "mine:gain=2.0:dither=true"
    frames = pack("t", {"x": X}, comm)
    message = unpack(frames)
    assert message.datatypes == {"x": "mine:bits=4:gain=2.0:mode=Fast:tag=a:dither=true"}
    assert np.array_equal(message.tensors["x"], X)
    assert message.tensors["x"].flags.writeable
    assert len(seen) == 2
    for context in seen:
        assert list(context.options.values()) == [4, 2.0, "Fast", "a", True]
        assert (context.layer, context.state, list(context.positions)) == (None, None, [*range(5)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not one of f32"),
        ("f16//f16", "not one of f32"),
        ("f16,f32", "separated by slash"),
        ("theirs", "auto, mine; a codec of your own needs --comm-plugin"),
        ("rot4:bits=3", "it takes none"),
        ("mine:bit=3", "no option 'bit'; it has bits, gain"),
        ("mine:bits", "needs one value"),
        ("mine:bits=3:bits=4", "needs one value"),
        ("mine:bits=9", "from 2 to 8"),
        ("mine:bits=2.5", "whole number"),
        ("mine:gain=nan", "not a number"),
        ("mine:mode=fast", "not one of Fast, slow"),
        ("mine:tag=a b", "not a word"),
        ("mine:dither=maybe", "not one of true, false"),
    ],
)
def test_a_bad_datatype_says_why(text, message):
    with_options()
    with pytest.raises(InputError, match=f"--comm-datatype: .*{message}"):
        CommParams(datatype=text)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: register_codec("rot4", raw, unraw), "built-in"),
        (lambda: register_codec("a/b", raw, unraw), "cannot name"),
        (lambda: register_codec("a", raw, None), "two functions"),
        (lambda: register_codec("a", raw, unraw, options={"n": 4}), "must be a CodecOption"),
        (lambda: CodecOption(None), "a default is"),
        (lambda: CodecOption(1, low=2), "a bad default"),
    ],
)
def test_a_bad_registration_says_why(make, message):
    with pytest.raises(InputError, match=message):
        make()
    assert names() == [*BUILT_IN, "auto"]


@pytest.mark.parametrize(
    ("encode", "decode", "message"),
    [
        (lambda *_: 1 / 0, unraw, r"failed in encode: ZeroDivision.*test_datatypes.py, line \d+"),
        (lambda x, _: x, unraw, "returned ndarray from encode"),
        (raw, lambda *_: sys.exit(3), "failed in decode: SystemExit"),
        (raw, lambda *_: None, "returned NoneType from decode"),
        (raw, lambda *_: X.T, r"returned float32 of shape \(33, 5\) from decode"),
        (raw, lambda *_: X.astype(int), "returned int64"),
    ],
)
def test_a_codec_that_misbehaves_is_named(encode, decode, message):
    register_codec("mine", encode, decode)
    with pytest.raises(WireError, match=f"the codec 'mine' {message}"):
        through(X, "mine")


def test_a_codec_cannot_change_the_callers_array_and_may_outgrow_it():
    def wasteful(x, context):
        payload = raw(x, context) + bytes(10000)
        x[:] = 0
        return payload

    register_codec("mine", wasteful, lambda payload, context: unraw(payload[:-10000], context))
    x = X.copy()
    assert np.array_equal(through(x, "mine", compress="lz4").tensors["x"], X)
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no file"),
        ("def (", "cannot be loaded: SyntaxError"),
        (REGISTERS.format("a") + "import absent", r"No module named 'absent' \(.*, line 3\)"),
        ("raise SystemExit", "cannot be loaded: SystemExit"),
        ("pass", "registers no codec"),
        (REGISTERS.format("int8"), "already registered by .*int8_codec.py"),
    ],
)
def test_a_plugin_file_that_fails_is_named_and_leaves_nothing(tmp_path, source, message):
    path = tmp_path / "my codec.py"
    if source:
        path.write_text(source)
    with pytest.raises(InputError, match=message) as caught:
        ContextParams.of(model="m", comm_plugin=[EXAMPLES[0], EXAMPLES[0], path])
    assert str(path) in str(caught.value)
    assert names() == [*BUILT_IN, "auto", "int8"]


def test_entry_points_are_found_and_a_broken_one_matters_only_when_named(tmp_path, monkeypatch):
    entries = ["bad = bad_one", "idle = json", "a = by_import", "b = by_call:register"]
    modules = {
        "bad_one": "raise OSError('no GPU')",
        "by_import": REGISTERS.format("a"),
        "by_call": f"def register():\n    exec({REGISTERS.format('b')!r})",
    }
    monkeypatch.syspath_prepend(install_package(tmp_path, entries, **modules))
    assert CommParams(datatype="a/b/f16").datatype == "a/b/f16"
    with pytest.raises(InputError, match="bad = bad_one cannot be loaded: OSError: no GPU"):
        CommParams(datatype="bad")
    with pytest.raises(InputError, match="idle = json registers no codec of that name"):
        CommParams(datatype="idle")
    assert "unusable: the entry point bad" in make_parser().format_help()


def test_help_lists_every_datatype_and_a_plugins_options(capsys):
    register_codec("mine", raw, unraw, help="keeps 100% of it")
    with pytest.raises(SystemExit):
        make_parser().parse_args(["--help", "--comm_plugin", str(EXAMPLES[1])])
    listing = " ".join(capsys.readouterr().out.partition("datatypes:")[2].split())
    assert [name for name in names() if name not in listing] == []
    assert "mine keeps 100% of it delta each row's" in listing
    assert ":bits=VALUE bits a value (one of 8, 16; default: 8)" in listing


@pytest.mark.parametrize("datatype", ["int8", "int8:exact=0", "delta", "delta:bits=16:weight=1"])
def test_the_examples_take_awkward_rows_and_refuse_a_cut_payload(datatype):
    load_plugins(EXAMPLES)
    for x in (X, X[:1], X[:, :1], np.zeros_like(X), np.where(X > 2, 1e5, X)):
        assert abs(through(x, datatype).tensors["x"] - x).max() <= abs(x).max() / 100
    tag, header, payload = pack("t", {"x": X}, CommParams(datatype=datatype))
    with pytest.raises(WireError, match="failed in decode"):
        unpack([tag, header, payload[:-1]])


def test_the_manual_quotes_the_example_as_it_is():
    code = EXAMPLES[0].read_text().partition("\n\n")[2]
    assert code in (ROOT / "docs" / "extending.md").read_text()
