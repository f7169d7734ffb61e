"""pipeline-run's contract with people and scripts."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cli.text_files import read_text
from pipeline import InputError
from tests import tiny_models
from tests.processes import GREEDY

TWO = ("--peers", "127.0.0.1:7000,127.0.0.1:7001")
NO_TORCH = "import sys; sys.modules['torch'] = None"
UNBUILT = "import sys; sys.modules['pipeline.kernels._native'] = None"
BENCH, CTL = (f"from cli.{name} import main; main()" for name in ("bench", "ctl"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--peers", "a:1,b"], "--peers: 'b' needs a port"),
        (["--peers", "::1:7,::1:8"], "brackets"),
        (["--peers", "a:1,A:1"], "listed twice"),
        ([*TWO, "--rank", 2], "--rank 2 is not in --peers"),
        ([*TWO, "--local", 2], "--local and --peers conflict"),
        ([*TWO, "--allow-from", "1.2.3.4/99"], "not a network"),
        ([*TWO, "--rank", 1], "--prompt is for the head"),
        (["--rank", 1], "--rank needs --peers"),
        (["--local", 0], "--local: '0'"),
        (["--local", 8], "7 layers, too few for 8 ranks"),
        (["--local", 2, "--layer-split", "1/2/4"], "3 shares, but the ring has 2"),
        (["--local", 2, "--layer-split", "0/7"], "positive share"),
        (["--comm-datatype", "f64"], "not one of f32, f16"),
        (["--comm_sparse_percentage", 0], "from 1 to 100"),
        (["--comm-sparse-percentage=101"], "from 1 to 100"),
        (["--comm-compress", "zip"], "not one of none, lz4"),
        (["--chat"], "--prompt conflicts with --chat"),
        (["--perplexity", "--temp", 0], "--perplexity conflicts with --temp"),
        (["--perplexity"], "less than one window"),
        (["--backend", "native", "--device", "mps"], "conflicts"),
        (["--gpu-layers", 2, "--device", "cpu"], "conflicts"),
        (["--backend", "torch", "--device", "opencl"], "conflicts"),
        (["--backend", "torch", "--device", "cuda:999"], "cuda:999"),
        (["-c", 4, "--local", 2], "no room in the context of 4"),
        (["-m", "/no/such/model"], "/no/such/model"),
        (["-m", __file__], "test_run.py"),
        (["--frobnicate"], "unrecognized arguments"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(launch, tiny, flags, message):
    run = launch("-m", tiny, "-p", "hello", *flags).ends(2, message)
    assert (run.out, run.err.count("\n") - run.err.count(": starting, ")) == ("", 1)


def test_bad_models_exit_with_2(launch, tiny, tmp_path):
    cut = tiny_models.save_gguf(tiny_models.build("llama"), tmp_path / "cut.gguf")
    cut.write_bytes(cut.read_bytes()[:-5000])
    launch("-m", cut, "--local", 2, *GREEDY).ends(2, "cut off")
    config = Path(shutil.copytree(tiny, tmp_path / "other")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "gpt2"}))
    launch("-m", config.parent, *GREEDY).ends(2, "unsupported architecture 'gpt2'")
    launch("-m", tiny).ends(2, "nothing to do")
    launch("-p", "x").ends(2, "--model is required")


def test_json_and_streamed_text_agree_and_a_native_rank_never_imports_torch(launch, tiny):
    flags = ("-m", tiny, "--local", 2, "-p", "hi", "-n", 30, "--seed", 3, "--ignore_eos")
    result = launch(*flags, "--json", setup=NO_TORCH, fresh=True).json()
    assert launch(*flags).ends(0, "tokens/s").out == result["text"] + "\n"
    assert len(result["tokens"]) == len(result["logprobs"]) == 30
    assert (result["finish_reason"], result["prompt_tokens"][0]) == ("length", 286)
    rates = "prefill_tokens_per_s", "decode_tokens_per_s"
    assert list(result["timings"]) == ["load_s", *rates, "first_token_s"]
    assert min(result["timings"].values()) > 0
    for rank, layers in zip(result["ranks"], ([0, 3], [3, 7]), strict=True):
        assert (rank["layers"], rank["backend"]) == ([layers], "native")
        assert rank["activation_bytes_sent"] > 0 < rank["peak_rss_bytes"]


def test_without_the_kernels_it_runs_on_torch_and_says_so(launch, tiny, alone):
    run = launch("-m", tiny, *GREEDY, "-n", 5, "--json", setup=UNBUILT)
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=5)
    assert (run.json()["tokens"], run.json()["ranks"][0]["backend"]) == (expected.tokens, "torch")
    assert run.err.count("running on the slower torch ops") == 1
    launch("-m", tiny, *GREEDY, "--backend", "native", setup=UNBUILT).ends(2, "C compiler")


@pytest.mark.parametrize(
    ("flags", "setup", "cause"),
    [
        ((*GREEDY, "--backend", "torch"), "", "--backend torch"),
        ((*GREEDY, "--backend", "torch", "--local", 3), "", "--backend torch"),
        ((*GREEDY, "--backend", "torch", "--device", "cuda"), "", "--backend torch"),
        ((*GREEDY, "--device", "mps"), "", "--device mps"),
        ((*TWO, "--rank", 1, "--backend", "torch"), "", "--backend torch"),
        (("--serve", 0, "--backend", "torch"), "", "--backend torch"),
        (GREEDY, UNBUILT, "install a C compiler"),
        (("speed", "--backend", "torch"), BENCH, "--backend torch"),
        (("codecs", "-f", __file__, "--local", 2, "--backend", "torch"), BENCH, "--backend torch"),
        (("plan", "--backend", "torch"), CTL, "--backend torch"),
    ],
)
def test_whatever_needs_torch_says_how_to_install_it(launch, tiny, flags, setup, cause):
    run = launch(*flags, "-m", tiny, setup=f"{NO_TORCH}\n{setup}").ends(2, cause)
    assert run.err.endswith(": pip install 'pipeline-run[torch]'\n")
    assert run.err.count("pip install") == 1


def test_chat_remembers_earlier_turns_until_cleared(launch, tiny, alone):
    flags = ("--chat", "--system", "be", "--temp", 0, "-n", 8, "--verbose")
    chat = launch("-m", tiny, "--local", 2, *flags, stdin=subprocess.PIPE)
    chat.communicate(b"one\n\ntwo\n/clear\none\n")
    messages, replies = [{"role": "system", "content": "be"}], []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        replies.append(alone.generate(messages, temp=0, max_tokens=8).text)
        messages.append({"role": "assistant", "content": replies[-1]})
    assert chat.ends(0).out == "\n".join([*replies, replies[0], ""])
    cached = [int(count) for count in re.findall(r"(\d+) of \d+ prompt tokens", chat.err)]
    first = len(alone.tokenize(messages[:2]))
    assert (cached[0], cached[2]) == (0, first - 1)
    assert cached[1] >= first


def test_perplexity_is_the_same_on_any_ring(launch, tiny, tmp_path):
    (tmp_path / "text").write_text("the user is in the room\n" * 30)
    flags = ("-m", tiny, "--perplexity", "-f", tmp_path / "text", "-c", 64)
    result = launch(*flags, "--local", 3, "--json").json()
    assert launch(*flags).ends(0).out.startswith(f"perplexity {result['perplexity']:.4f} +/- ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "my prómpt.txt"
    path.write_bytes("héllo\r\nworld\r\n".encode(encoding))
    assert read_text(str(path)) == "héllo\nworld"


@pytest.mark.parametrize(("data", "message"), [(b"h\xe9", "not UTF-8"), (b"GGUF\3\0", "NUL")])
def test_an_ambiguous_text_file_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(str(tmp_path / "text"))
