"""--config, and the answer to prima.cpp's flags."""

import json
import re
import shlex

import pytest

from cli import ctl, run, task
from cli.program import run_command
from cli.run import refuse_prima_flags
from pipeline import InputError
from tests.processes import GREEDY, ROOT, free_peers

MANUAL = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "cluster.md").read_text(), re.S)[1]


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The flags that pipeline-run would start with."""

    def start(text, *words, encoding="utf-8"):
        path, seen = tmp_path / "mon réseau.toml", []
        path.write_bytes(text.encode(encoding))
        monkeypatch.setattr("sys.argv", ["pipeline-run", "--config", str(path), *words])
        monkeypatch.setattr(run, "_start", seen.append)
        run._run()
        return {k: v for k, v in vars(seen[0]).items() if v and k not in ("config", "command")}

    return start


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_host_takes_its_part_of_the_manuals_file(started, tmp_path, encoding):
    text = MANUAL.replace("\n", "\r\n\r\n")
    every = {"peers": "A:7000,B:7000,C:7000", "cluster_key": str(tmp_path / "ring.key")}
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    head = every | {"comm_datatype": "rot4", "model": model}
    assert started(text, encoding=encoding) == head | {"serve": "8080"}
    assert started(text, "--chat", encoding=encoding) == head | {"chat": True}
    worker = every | {"max_memory": "6GiB"}
    assert started(text, "--rank=1", encoding=encoding) == worker | {"rank": "1"}
    assert started(text, "--rank", "2") == worker | {"rank": "2", "threads": "2"}
    assert started(text, "--rank", "2", "-t", "5")["threads"] == "5"


def test_values_of_each_kind(started, tmp_path):
    text = """
        m = "a.gguf"
        ignore_eos = true
        raw = false
        prefetch = false
        trace = true
        stop = ["a,b", "c"]
        allow-from = "10.0.0.0/8"
        layer-split = [10, 22]
        draft = "lookup"
        temp = 0
    """
    assert started(text) == {
        "model": str(tmp_path / "a.gguf"),
        "ignore_eos": True,
        "prefetch": "off",
        "trace": "pipeline-trace.json",
        "stop": ["a,b", "c"],
        "allow_from": ["10.0.0.0/8"],
        "layer_split": "10,22",
        "draft": "lookup",
        "temp": "0",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t = 1\nm =\xa0'a'\n", r"not TOML.*line 2.*m =\\xa0"),
        ('model = "C:\\models\\a.gguf"', "single quotes"),
        ("thread = 2", "unknown key 'thread'; try threads"),
        ("[workers]\nt = 2", "try worker"),
        ("[head]\nconfig = 'other.toml'", r"\[head\]: it has the unknown key 'config'"),
        ("t = 1\nthreads = 2", "threads is already set"),
        ("chat = 'yes'", "true or false"),
        ("threads = true", "takes N"),
        ("threads = [1, 2]", "not a list"),
        ("head = 1", r"\[head\] is not a table"),
        ("[rank.first]", "needs a rank's number"),
        ("version = 2", "this release reads 1"),
        ("#" * (2 << 20), "limit of 1 MiB"),
        ("stop = " + "[" * 5000, "not TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_cause(started, text, message):
    with pytest.raises(InputError, match=message):
        started(text)


def test_every_name_that_workers_pass_over_is_a_flag():
    known = {action.dest for action in run.make_parser().actions.values()}
    assert known >= set(task.SET_BY_THE_HEAD)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("top-k = -5", r"--top-k: .* \(.*ring.toml sets --top-k\)$"),
        ("chat = true\nraw = true", r"ring.toml sets --chat and --raw\)$"),
        ("threads = 1", r"flags come from .*ring.toml\)$"),
    ],
)
def test_an_error_about_a_files_flag_names_the_file(tmp_path, monkeypatch, text, note):
    (path := tmp_path / "ring.toml").write_text(text)
    monkeypatch.setattr("sys.argv", ["pipeline-run", "-m", "x", "--config", str(path)])
    with pytest.raises(InputError, match=note):
        run._run()


def test_a_real_ring_from_one_file(launch, tiny, alone, tmp_path):
    path = tmp_path / "ring.toml"
    path.write_text(
        f"peers = {free_peers(2)}\nmodel = '{tiny}'\nprompt = '{GREEDY[1]}'\nt = 1\ntemp = 0\n"
        "n = 6\nignore-eos = true\njson = true\n[worker]\nonce = true"
    )
    worker = launch("--config", path, "--rank", 1)
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=6)
    assert launch("--config", path).json()["tokens"] == expected.tokens
    assert "ignoring" not in worker.ends(0).err
    launch("--config", path, "--local", 2).ends(2, f"{path} sets --peers")


def test_another_program_takes_the_flags_that_it_has(tmp_path, monkeypatch, capsys):
    (tmp_path / "ring.toml").write_text("cache-dir = 'kept'\nserve = 1\nthreads = 3")
    words = ["cache", "--json", "--config", str(tmp_path / "ring.toml")]
    monkeypatch.setattr("sys.argv", ["pipeline-ctl", *words])
    run_command(ctl.make_parser().parse_args())
    assert json.loads(capsys.readouterr().out)["folder"].startswith(str(tmp_path / "kept"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "--world 2 --rank 0 --master a --next b --prefetch -lw 8,24 -p 'hi you' -cnv",
            "-p 'hi you' --chat --rank 0 --peers a:9000,b:9001 --layer-split 8/24",
        ),
        (
            "--world=4 --rank 1 --master a --next fe80::2 --data_port 70 --signal-port 80 -c 9",
            "-c 9 --rank 1 --peers 'a:70,HOST1:71,[fe80::2]:72,HOST3:73'",
        ),
        ("--world 1 -m x", "-m x"),
    ],
)
def test_primas_flags_print_a_command_that_parses(old, new):
    with pytest.raises(InputError, match="is prima") as caught:
        refuse_prima_flags(shlex.split(old))
    assert str(caught.value).splitlines()[1] == f"  pipeline-run {new}"
    run.make_parser().parse_args(shlex.split(new))


def test_the_manual_shows_what_a_prima_command_prints(launch):
    page = (ROOT / "docs" / "cluster.md").read_text()
    example = r"## Moving from prima.*?\$ pipeline-run (.*?)\n(.*?)```"
    command, printed = re.search(example, page, re.S).groups()
    assert launch(*shlex.split(command)).ends(2).err == printed
