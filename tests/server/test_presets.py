"""Preset files, and which model a name means."""

import codecs

import pytest

from pipeline import InputError
from pipeline.params.serve import PresetParams
from pipeline.server.catalogue import Catalogue
from pipeline.server.presets import MAX_FILE_BYTES, read_presets
from pipeline.server.responses import ApiError

FILE = """\
version = 1
; every model
[*]
c = 512
temp = 0.1

[org/Small:Q8_0]  # an alias keeps its case
hf = org/small:Q8_0
ctx_size = 256 ; its own
stop = "\\n# "
stop = a=b;c
ignore-eos = On

[größer]
m = big.gguf
comm-datatype = f16
load-on-startup = true
"""


def write(folder, text, name="models.ini"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_section_outranks_the_common_one_which_outranks_the_flags(tmp_path, encoding, newline):
    path = write(tmp_path, FILE.replace("\n", newline).encode(encoding))
    small, big = read_presets(path, {"context": "64", "local": "2", "temp": "1", "top_k": "3"})
    assert (small.alias, small.where, small.is_first) == ("org/Small:Q8_0", f"{path}:7", False)
    assert (small.params.model, small.params.context) == ("org/small:Q8_0", 256)
    stops = ("\n# ", "a=b;c")
    assert small.sampling == {"temp": 0.1, "top_k": 3, "stop": stops, "ignore_eos": True}
    assert (big.alias, big.params.model, big.is_first) == ("größer", f"{tmp_path}/big.gguf", True)
    assert (big.params.context, big.params.local, big.params.comm.datatype) == (512, 2, "f16")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("[a]\nm = x\ntemprature = 1", 3, "try temperature"),
        ("[a]\nm = x\n\n[a]\nm = y", 4, "models.ini:1"),
        ("[*]\nc = 1\n[*]\nc = 2", 3, "models.ini:1"),
        ("[a]\nm = x\nc = 1\nctx-size = 2", 4, "already set at"),
        ("[a]\nm = x\ntemp = warm", 3, "'warm' is not a number"),
        ("[*]\ncomm-datatype = f17\n[a]\nm = x", 2, "f17"),
        ("[a]\nm = x\nignore-eos = maybe", 3, "true or false"),
        ("[a]\nm = x\npeers = a:1,b:1", 3, "on the command line"),
        ("[a]\nm = x\napi-key = secret", 3, "on the command line"),
        ("[a]\nm = x\nngl = 3\ndevice = cpu", 3, "conflicts with --device"),
        ("\n[a]\nc = 1", 2, "needs a line model"),
        ("[a\nm = x", 1, "expected [ALIAS]"),
        ("[a]\nmodel x", 2, "expected [ALIAS]"),
        ("[]\nm = x", 1, "an alias is"),
        ("[a]\nm = x\nstop = ###", 3, "in quotes"),
        ('[a]\nm = "C:\\models"', 2, "backslash twice"),
        ("c = 1\n[a]\nm = x", 1, "under [*]"),
        ("version = 2\n[a]\nm = x", 1, "version 1"),
        (b"[a]\r\nm = caf\xe9", 2, "UTF-8"),
        (b"[a]\nm = \0x", 2, "UTF-8"),
        ("[*]\nload-on-startup = 1\n[a]\nm = x\n[b]\nm = y", 5, "one model at a time"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, text, line, words):
    path = write(tmp_path, text)
    with pytest.raises(InputError) as caught:
        read_presets(path, {})
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert words in str(caught.value)


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.ini file"):
        read_presets(str(tmp_path), {})
    write(tmp_path, "[*]\nc = 8\n[one]\nm = x", "a.ini")
    write(tmp_path, codecs.BOM_UTF8 + b"m = y", "two.INI")
    write(tmp_path, b"\0\5", "._a.ini")
    write(tmp_path, "not a preset", "notes.txt")
    found = read_presets(str(tmp_path), {})
    assert [(one.alias, one.params.context) for one in found] == [("one", 8), ("two", 0)]
    write(tmp_path, "[one]\nm = z", "z.ini")
    with pytest.raises(InputError, match=r"z\.ini:1: \[one\] is already at .*a\.ini:3"):
        read_presets(str(tmp_path), {})


@pytest.mark.parametrize(
    ("size", "words"), [(None, "cannot read"), (0, "names no"), (MAX_FILE_BYTES + 1, "larger")]
)
def test_a_file_that_is_absent_empty_or_huge_is_refused(tmp_path, size, words):
    path = str(tmp_path / "absent.ini") if size is None else write(tmp_path, ";" * size)
    with pytest.raises(InputError, match=words):
        read_presets(path, {})


def test_an_unknown_name_is_refused_only_among_presets_without_a_fallback(tmp_path, tiny):
    path = write(tmp_path, "[small]\nm = x\n[large]\nm = y")
    strict = Catalogue({}, PresetParams(models_preset=path), {})
    assert strict.resolve("large") == (strict.presets["large"], False)
    assert strict.resolve(None) == (None, False)
    with pytest.raises(ApiError, match="try 'large'") as caught:
        strict.resolve("larg")
    assert caught.value.status == 404
    lenient = Catalogue({}, PresetParams(models_preset=path, model_fallback=True), {})
    plain = Catalogue({"model": tiny}, PresetParams(), {})
    assert lenient.resolve("gpt-4o") == plain.resolve("gpt-4o") == (None, True)
    assert plain.resolve(tiny) == plain.resolve(plain.first.alias) == (plain.first, False)


def test_the_first_model_is_that_of_the_flag_or_else_the_first_section(tmp_path, tiny):
    params = PresetParams(models_preset=write(tmp_path, "[small]\nm = x\n[large]\nm = y"))
    assert Catalogue({}, params, {}).first.alias == "small"
    assert Catalogue({"model": "large"}, params, {}).first.params.model == "y"
    joined = Catalogue({"model": tiny}, params, {})
    assert list(joined.presets) == [joined.first.alias, "small", "large"]
    assert joined.first.params.model == tiny
