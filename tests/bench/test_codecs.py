"""pipeline-bench codecs, on rings of real processes."""

import csv
import json
import random
import signal
import subprocess
from dataclasses import fields, replace
from importlib.metadata import version
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers

from cli.bench import make_parser
from pipeline import InputError, Ring
from pipeline.bench.codecs.report import Row
from pipeline.bench.params import CodecsParams
from pipeline.comm.codecs import datatypes
from pipeline.engine.api.provenance import Provenance
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import model_hash
from pipeline.options import flag
from tests.processes import ROOT, Launcher, free_peers

WINDOW, WINDOWS, HIDDEN, CUTS = 32, 3, 64, (2, 5)
WORDS = ["the", "user", "is", "in", "a", "room", "of", "walls", "and", "it", "rains", "7", ".\n"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=4000))
FLAGS = ("-t", 1, "-c", WINDOW, "--cache-type", "f32")
REPLY, _RANDOM = 6, random.Random(1)
QUESTIONS = [
    {
        "question": " ".join(_RANDOM.sample(WORDS[:-1], 4)),
        "choices": _RANDOM.sample(WORDS[:-1], 3),
        "answer": n % 3,
    }
    for n in range(18)
]
PLUGIN = """
import numpy as np
from pipeline import CodecOption, register_codec

def decode(payload, context):
    x = np.frombuffer(payload, np.float32).reshape(context.rows, context.width)
    return x + np.float32(context.options["offset"])

for name, offset in {offsets}.items():
    options = {{"offset": CodecOption(offset)}}
    register_codec(name, lambda x, _: x.tobytes(), decode, options=options)
"""
FIRST_ROWS = """
import numpy as np
from pipeline import register_codec

def encode(x, context):
    header, context.state["has_begun"] = bytes(0 if context.state else 64), True
    return x.tobytes() + header

def decode(payload, context):
    shape = context.rows, context.width
    return np.frombuffer(payload, np.float32, np.prod(shape)).reshape(shape)

register_codec("first", encode, decode, stateful=True)
"""


def plugin(path, **offsets):
    """An offset of 1e300 is an infinity in float32."""
    path.write_text(PLUGIN.format(offsets=offsets))
    return "--comm-plugin", path


def bench(launch, *flags, first="", **settings):
    """The launcher starts pipeline-run, which never comes to run: the bench exits first."""
    return launch(
        "codecs", *flags, setup=f"{first}\nfrom cli.bench import main\nmain()", **settings
    )


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def sweep(tiny, text, tmp_path_factory):
    """Its rows by label, its folder of outputs, and its log."""
    folder = tmp_path_factory.mktemp("sweep")
    launch = Launcher(folder)
    (folder / "asked.json").write_text(json.dumps(QUESTIONS))
    process = bench(
        launch,
        *("-m", tiny, "-f", text, *FLAGS, "--windows", WINDOWS, "--json"),
        *("--local", 3, "--layer-split", "2/3/2", "--comm-sparse-percentage", "25,50"),
        *("--comm_datatype", "bf16,f32_sparsity,f32/bf16,f32/f32/bf16,auto,BF16"),
        *("--csv", folder / "rows.csv", "--plot", folder / "plot.svg"),
        *("-n", REPLY, "--by-cut", "--choices", folder / "asked.json", "--baseline", "bf16"),
        *("--window-rows", folder / "windows.csv", "--token-rows", folder / "tokens.csv"),
    )
    try:
        rows = process.json()
    finally:
        launch.end_all()
    return {(row["datatype"], row["sparse_percentage"]): row for row in rows}, folder, process.err


def table(path, datatype, kept=""):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if (row["datatype"], row["sparse_percentage"]) == (datatype, kept)]


def logprobs_by_transformers(model, tokens, change, cuts=CUTS, scored=slice(WINDOW // 2, -1)):
    """[windows, scored tokens, vocabulary], with `change` made to the activations at each cut."""
    hooks = [
        model.model.layers[cut].register_forward_pre_hook(lambda _, x: (change(x[0]), *x[1:]))
        for cut in cuts
    ]
    with torch.no_grad():
        logits = model(tokens).logits[:, scored]
    for hook in hooks:
        hook.remove()
    return logits.double().log_softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [25, 50])
def test_the_figures_equal_those_of_transformers(sweep, tiny, kept):
    def largest(x):
        return x * (x.abs() >= x.abs().topk(HIDDEN * kept // 100).values[..., -1:])

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokens = tokenizer(TEXT).input_ids
    tokens = torch.tensor(tokens[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    p, q = (logprobs_by_transformers(model, tokens, change) for change in (torch.clone, largest))
    targets = tokens[:, WINDOW // 2 + 1 :, None]
    exact_loss, loss = (-each.gather(-1, targets) for each in (p, q))
    kl = (p.exp() * (p - q)).sum(-1)

    row = sweep[0]["f32_sparsity", kept]
    assert row["kl"] == pytest.approx(kl.mean().item(), rel=1e-3)
    assert row["top1"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    assert row["top1"] < 1
    assert row["perplexity"] == pytest.approx(loss.mean().exp().item(), rel=1e-4)
    assert row["perplexity_ratio"] == pytest.approx((loss - exact_loss).mean().exp().item(), 1e-4)
    assert row["kl_standard_error"] >= 0.999 * kl.mean(1).std().item() / WINDOWS**0.5
    assert (row["scored_tokens"], row["cuts"]) == (kl.numel(), list(CUTS))
    # Values, a bitmap, and 4 bytes for each of a window's 2 batches.
    size = (WINDOW - 1) * (4 * HIDDEN * kept // 100 + HIDDEN // 8) + 2 * 4
    assert row["payload_bytes"] == len(CUTS) * WINDOWS * size
    assert row["bits_per_value"] == 8 * size / ((WINDOW - 1) * HIDDEN)
    assert row["bytes_per_token"] == 2 * (4 * HIDDEN * kept // 100 + HIDDEN // 8 + 4) + 4 * HIDDEN

    assert row["kl_p99"] == pytest.approx(kl.quantile(0.99).item(), rel=1e-3)
    bins = kl.tensor_split([start - WINDOW // 2 for start in row["positions"][1:]], dim=1)
    assert row["kl_by_position"] == pytest.approx([one.mean().item() for one in bins], rel=1e-3)
    for cut, ours in zip(CUTS, row["kl_by_cut"], strict=True):
        alone = logprobs_by_transformers(model, tokens, largest, [cut])
        assert ours == pytest.approx((p.exp() * (p - alone)).sum(-1).mean().item(), rel=1e-3)
    finer = table(sweep[1] / "tokens.csv", "f32_sparsity", f"{kept}.0")
    assert [float(one["kl"]) for one in finer] == pytest.approx(kl.flatten().tolist(), rel=1e-2)
    assert [int(one["token"]) for one in finer] == targets.flatten().tolist()
    texts = [tokenizer.decode(one) for one in targets.reshape(-1, 1)]
    assert [json.loads(one["token_text"]) for one in finer] == texts

    def greedy(change):
        text = tokens[:, : WINDOW // 2 + 1]
        for _ in range(REPLY):
            last = logprobs_by_transformers(model, text, change, scored=slice(-1, None))
            text = torch.hstack([text, last.argmax(-1)])
        return text[:, -REPLY:]

    shared = (greedy(torch.clone) == greedy(largest)).cumprod(1).sum(1).tolist()
    windows = table(sweep[1] / "windows.csv", "f32_sparsity", f"{kept}.0")
    assert [int(one["greedy_tokens"]) for one in windows] == shared != [REPLY] * WINDOWS
    assert row["greedy_tokens"] == np.median(shared)

    def logprob(question, choice):
        asked, whole = (tokenizer(text).input_ids for text in (question, f"{question} {choice}"))
        scored = slice(len(asked) - 1, -1)
        rows = logprobs_by_transformers(model, torch.tensor([whole]), largest, scored=scored)[0]
        return sum(one[token].item() for one, token in zip(rows, whole[len(asked) :], strict=True))

    scores = np.array([[logprob(q["question"], c) for c in q["choices"]] for q in QUESTIONS])
    answers, lengths = zip(
        *((q["answer"], [*map(len, q["choices"])]) for q in QUESTIONS), strict=True
    )
    assert row["accuracy"] == np.mean(scores.argmax(1) == answers)
    assert row["accuracy_norm"] == np.mean((scores / lengths).argmax(1) == answers)
    baseline = sweep[0]["bf16", None]
    assert row["kl_ratio"] == pytest.approx(row["kl"] / baseline["kl"])
    assert row["accuracy_difference"] == pytest.approx(row["accuracy"] - baseline["accuracy"])


@pytest.mark.slow
def test_the_link_back_counts_only_when_it_is_coded(sweep):
    rows = sweep[0]
    assert [datatype for datatype, _ in rows][:3] == ["f32", "bf16", "f32_sparsity"]
    assert len(rows) == 7
    bits = {datatype: row["bits_per_value"] for (datatype, _), row in rows.items()}
    assert (bits["f32"], bits["bf16"], bits["f32/bf16"]) == (32, 16, 24)
    assert bits["f32/f32/bf16"] == pytest.approx((2 * 31 * 32 + 15 * 16) / (2 * 31 + 15))
    assert rows["bf16", None]["link_bits_per_value"] == [16, 16, 32]
    assert set(rows["auto", None]["link_datatypes"][0].split("+")) <= set(datatypes.names())
    assert rows["f32/f32/bf16", None]["kl"] > 0
    assert (rows["f32", None]["kl"], rows["f32", None]["top1"]) == (0, 1)


@pytest.mark.slow
def test_progress_csv_and_plot(sweep, tiny):
    rows, folder, log = sweep
    made = {"model_hash": model_hash(open_checkpoint(tiny)), "release": version("pipeline-run")}
    made |= {"threads": "1 1 1", "cache_type": "f32", "cuts": "2 5", "seed": "0"}
    for name in ("rows.csv", "windows.csv", "tokens.csv"):
        assert table(folder / name, "bf16")[0].items() >= made.items()
    assert f"window 1 of {WINDOWS}: f32" in log
    assert "\r" not in log
    with (folder / "rows.csv").open() as file:
        cells = list(csv.DictReader(file))
    for name in ("kl", "bits_per_value", "encode_s", "decode_s", "tokens_per_s"):
        assert [float(cell[name]) for cell in cells] == [row[name] for row in rows.values()]
        assert float(cells[1][name]) > 0
    assert "f32_sparsity 25%" in (folder / "plot.svg").read_text()


@pytest.mark.slow
def test_cuts_across_hosts_with_lz4_and_a_text_from_a_pipe(launch, tiny, tmp_path):
    """The worker's own datatype must not reach the reference, which --perplexity pins."""
    peers, text = free_peers(2), "the user " * 40
    shared = plugin(tmp_path / "shared.py", shift=0.1)
    launch.rank(tiny, 1, peers, "--comm-datatype", "bf16", *shared)
    process = bench(
        launch,
        *("-m", tiny, "-f", "-", *FLAGS, "--peers", ",".join(peers), "--json", "--cuts", "1-6:5"),
        *("--comm-datatype", "shift:offset=1e300,lonely,q4_0", "--comm-compress", "lz4"),
        *(*shared, *plugin(tmp_path / "head.py", lonely=0.1)),
        *("--trace", tmp_path / "run.json", "--dump-folder", tmp_path / "dump"),
        stdin=subprocess.PIPE,
    )
    process.communicate(text.encode())
    rows = json.loads(process.ends(1, "lonely failed; the other rows are complete").out)
    assert "rank 1 lacks the codec 'lonely" in rows[2]["error"]
    rows = [row for row in rows if not row["error"]]
    with Ring(tiny, threads=1, context=WINDOW, cache_type="f32") as ring:
        expected = ring.perplexity(text)
    assert [row["cuts"] for row in rows] == [[1], [1], [6], [6]]
    for exact in rows[::2]:
        assert exact["perplexity"] == expected.perplexity
        assert exact["scored_tokens"] == expected.scored_tokens
    assert rows[1]["kl"] != rows[3]["kl"]
    assert rows[1]["bits_per_value"] < 4.5  # a text that repeats, so lz4 finds something
    # Each placement had a ring, and another after the infinity.
    assert len([*tmp_path.glob("run*.json")]) == len([*tmp_path.rglob("send_0.bin")]) == 4


@pytest.mark.slow
def test_all_types_are_swept_and_one_that_breaks_loses_only_its_row(launch, tiny, text, tmp_path):
    plugins = plugin(tmp_path / "mine.py", poison=1e300, shift=0.1)
    assert "poison" in bench(launch, "--help", *plugins).ends(0).out
    flags = ("-m", tiny, "-f", text, *FLAGS, "--local", 2, "--windows", 2, "--json", *plugins)
    rows = json.loads(bench(launch, *flags).ends(1, "poison failed").out)
    assert {row["datatype"] for row in rows} >= {*datatypes.BUILT_IN, "auto", "poison", "shift"}
    assert [row["sparse_percentage"] for row in rows if row["datatype"] == "sparse"] == [10, 25, 50]
    (failed,) = [row for row in rows if row["windows"] != 2]
    assert (failed["datatype"], failed["kl"]) == ("poison", None)
    assert "infinit" in failed["error"]
    assert rows[-1]["kl"] > 0


@pytest.mark.slow
def test_a_signal_keeps_the_whole_windows_and_the_sweep_resumes(launch, tiny, text, tmp_path):
    often = "import cli.bench_output as output\noutput._SECONDS_BETWEEN_LOG_LINES = 0"
    flags = ("-m", tiny, "-f", text, *FLAGS, "--local", 2, "--link", "100mbit,10ms", "-n", 2)
    flags += ("--resume", tmp_path / "sweep.jsonl", "--comm-datatype", "f16,sparse")
    process = bench(launch, *flags, "--csv", tmp_path / "rows.csv", first=often)
    process.await_log("window 3 of").send_signal(signal.SIGINT)
    process.ends(128 + signal.SIGINT, "did not finish")
    with (tmp_path / "rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["datatype"] for row in rows] == ["f32", "f16", "sparse"]
    (done,) = {int(row["windows"]) for row in rows}
    assert float(rows[0]["tokens_per_s"]) < (WINDOW // 2 + 1) / 0.02  # the delay of two links
    assert float(rows[0]["decode_tokens_per_s"]) < 1 / 0.02
    assert "sparse 50%" in process.out

    flags += ("--windows", done + 4, "--json")
    resumed = bench(launch, *flags, "--baseline", "f16", "--link", "none", first=often)
    slow, fast = np.split(np.array(resumed.json()), 2)
    assert f"10ms, window {done} of" not in resumed.err
    assert f"10ms, window {done + 4} of" in resumed.err
    fresh = bench(launch, *flags, "--baseline", "f16", "--resume", tmp_path / "other").json()
    for name in ("kl", "perplexity", "payload_bytes", "greedy_tokens", "kl_ratio_low"):
        assert [r[name] for r in slow] == [r[name] for r in fast] == [r[name] for r in fresh]
    assert 1 < slow[2]["kl_ratio_low"] < slow[2]["kl_ratio"] < slow[2]["kl_ratio_high"]

    (other := tmp_path / "other.txt").write_text(TEXT + "!")
    for change, cause in [(("-t", 2), "--threads"), (("-f", other), "text")]:
        assert not bench(launch, *flags, *change).ends(2, f"measured with another {cause}").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "one rank has no link"),
        ("--local 2 --comm-datatype f16,q5", "q5"),
        ("--local 2 --comm-datatype f16/f16/f16", "f16/f16/f16"),
        ("--local 2 --comm-sparse-percentage 10,0", "'0' is not a number"),
        ("--local 2 --cuts 7", "from 1 to 6"),
        ("--local 2 --cuts 3 --layer-split 3/4", "conflict"),
        ("--peers 127.0.0.1:1,127.0.0.1:2 --link 5mbit", "--link needs --local"),
        ("--local 2 -c 100000", "less than one window"),
        ("--local 2 --plot {folder}/plot.gif", "does not end in one of .png"),
        ("--local 2 --csv {folder}/absent/rows.csv", "--csv: cannot write"),
        ("--local 2 --csv {folder}", "is a folder"),
        ("--local 2 --csv {text}", "--csv and --file both name"),
        ("--local 2 --token-rows {text}", "--token-rows and --file both name"),
        ("--local 2 --choices {text}", "first row must name columns"),
        ("--local 2 --baseline rot5", "--baseline: .*rot5"),
        ("--local 2 -c 32 --score-from 31", "leaves nothing"),
        ("--local 2 --json --csv", "cannot both be printed"),
    ],
)
def test_bad_input_is_refused_before_a_rank_starts(tiny, text, monkeypatch, flags, cause):
    monkeypatch.setattr("pipeline.bench.codecs.measure.open_ring", pytest.fail)
    words = flags.format(folder=text.parent, text=text).split()
    parsed = make_parser().parse_args(["codecs", "-m", tiny, "-f", str(text), *words])
    with pytest.raises(InputError, match=cause):
        parsed.command(parsed)


def test_a_planned_ring_keeps_its_links_and_its_first_cuts(tiny, text, tmp_path, monkeypatch):
    lists = {"processors": ["p"] * 2, "devices": ["d"] * 2, "threads": [1, 1], "cuts": [2]}
    words = dict.fromkeys(["model_hash", "release", "quantisation", "cache_type"], "")
    made, opened = Provenance(**lists, **words, seed=None), MagicMock()
    opened().__enter__().start.side_effect = InputError("started")
    monkeypatch.setattr("pipeline.bench.codecs.measure.open_ring", opened)
    flags = ["codecs", "-m", tiny, "-f", text, *FLAGS, "--peers", "127.0.0.1:1,127.0.0.1:2"]
    parsed = make_parser().parse_args(map(str, [*flags, "--resume", tmp_path / "sweep"]))
    for now, split, cause in [
        (made, None, "started"),
        (made, (2, 5), "started"),
        (replace(made, cuts=[3]), (2, 5), r"cuts \[3\], and those had \[2\]"),
        (replace(made, processors=["p"]), (2, 5), "one rank, and so no link"),
    ]:
        monkeypatch.setattr("pipeline.bench.codecs.measure.provenance", MagicMock(return_value=now))
        with pytest.raises(InputError, match=cause):
            parsed.command(parsed)
        (params,) = opened.call_args.args
        assert (params.layer_split, params.tensor_parallel) == (split, 1)
    for now, cuts, cause in [
        (replace(made, cuts=[1, 4, 5]), 2, "--cuts 2 cannot be kept"),
        (replace(made, cuts=[4], devices=["e"] * 2), 4, "another devices"),
    ]:
        monkeypatch.setattr("pipeline.bench.codecs.measure.provenance", MagicMock(return_value=now))
        parsed.cuts = str(cuts)
        with pytest.raises(InputError, match=cause):
            parsed.command(parsed)


@pytest.mark.slow
def test_laps_and_a_codecs_state_are_a_real_runs_and_a_refusal_keeps_the_files(
    launch, tiny, text, tmp_path
):
    (codec := tmp_path / "first.py").write_text(FIRST_ROWS)
    flags = "-m", tiny, "-f", text, *FLAGS, "--local", 2, "-lw", 2, "--windows", 2, "-n", REPLY
    flags += "--comm-plugin", codec, "--resume", tmp_path / "sweep", "--csv", tmp_path / "rows.csv"
    exact, own = bench(launch, *flags, "--comm-datatype", "first", "--json").json()
    links = len(exact["cuts"]) + 1
    assert exact["bytes_per_token"] == own["bytes_per_token"] == links * 4 * HIDDEN > 8 * HIDDEN
    finished = (tmp_path / "rows.csv").read_text()
    other = {"PIPELINE_ISA": "none"}
    assert bench(launch, *flags, "--comm-datatype", "first,f16", env=other).wait(60)
    assert (tmp_path / "rows.csv").read_text() == finished


def test_the_manual_has_every_field_and_flag():
    page = (ROOT / "docs" / "measuring.md").read_text()
    names = [f"`{item.name}`" for item in fields(Row)] + list(map(flag, CodecsParams.options()))
    assert [name for name in names if name not in page] == []
