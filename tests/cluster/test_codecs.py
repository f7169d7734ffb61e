"""Types by link, switching them, and codecs of one's own, on rings of real processes."""

import json
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from pipeline import CommParams, InputError, Ring, RingError, register_codec
from tests.codec_registry import EXAMPLES, install_package, own_registry
from tests.processes import GREEDY, PATIENCE, ROOT, free_peers

PROMPT = list(range(1, 11))
OPTIONS = {"temp": 0, "max_tokens": 4, "ignore_eos": True}
ASK = (*GREEDY, "-n", 4, "--json")
INT8 = ("--comm-plugin", EXAMPLES[0])


def register_closures(log):
    """As a notebook would: no worker could import these."""

    def note(side, context):
        with open(log, "a") as file:
            print(json.dumps([side, context.layer, context.positions.tolist()]), file=file)

    def decode(payload, context):
        note("decode", context)
        return np.frombuffer(payload, np.float32).reshape(context.rows, context.width)

    lock = threading.Lock()
    register_codec("spy", lambda x, context: note("encode", context) or x.tobytes(), decode)
    register_codec("locked", lambda x, context: lock and x.tobytes(), decode)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("spy") / "log"


@pytest.fixture(scope="module")
def ring(tiny, log):
    with own_registry():
        register_closures(str(log))
        options = {"comm_plugin": EXAMPLES, "comm_datatype": "int8", "chunk_size": 6}
        with Ring(tiny, local=3, layer_split="2/3/2", **options) as made:
            yield made


def run(ring, datatype, **comm):
    """The logprobs, and the bytes that each link carried for 13 rows out and 4 back."""
    ring._engine.start().set_comm(CommParams(datatype=datatype, **comm))
    before, logprobs, after = ring.ranks(), ring.generate(PROMPT, **OPTIONS).logprobs, ring.ranks()
    pairs = list(zip(before, after, strict=True))
    values = [new.activation_values_sent - old.activation_values_sent for old, new in pairs]
    assert values == [13 * 64, 13 * 64, 4 * 64]
    assert all(new.encode_s > old.encode_s and new.decode_s > old.decode_s for old, new in pairs)
    return logprobs, [new.activation_bytes_sent - old.activation_bytes_sent for old, new in pairs]


def test_each_link_carries_its_own_type_and_a_switch_back_is_exact(ring, alone):
    exact = alone.generate(PROMPT, **OPTIONS).logprobs
    lossy, sent = run(ring, "q4_0/f16/q8_0")
    assert (sent, lossy != exact) == ([13 * 36, 13 * 128, 4 * 68], True)
    assert [rank.datatype for rank in ring.ranks()] == ["q4_0", "f16", "q8_0"]
    assert run(ring, "f16/sparse", sparse_percentage=100)[1] == [13 * 128, 13 * 128 + 20, 4 * 256]
    assert run(ring, "f32") == (exact, [13 * 256, 13 * 256, 4 * 256])


def test_the_examples_run_and_state_is_announced_once(ring, alone, caplog):
    exact = alone.generate(PROMPT, **OPTIONS).logprobs
    logprobs, sent = run(ring, "int8:exact=2")
    assert sent == [2 * 256 + 11 * 68] * 2 + [4 * 256]
    assert logprobs == pytest.approx(exact, abs=0.1)
    assert not caplog.messages
    assert run(ring, "delta")[1] == [13 * 68, 13 * 68, 4 * 256]
    run(ring, "delta:bits=16/delta:bits=16/delta:bits=16")
    with ring.conversation() as chat:
        for prompt in (PROMPT, [*PROMPT[:4], 99, 98], PROMPT * 2):  # each rewinds the last
            other = ring.stream([7] * 9, **OPTIONS)
            for done in (chat.generate(prompt, **OPTIONS), other.result()):
                expected = alone.generate(done.prompt_tokens, **OPTIONS).logprobs
                assert done.logprobs == pytest.approx(expected, abs=0.005)
    assert ["delta keeps state" in message for message in caplog.messages] == [True]


def test_a_closure_reaches_local_workers_and_is_told_layers_and_positions(ring, alone, log):
    assert run(ring, "spy/spy/spy")[0] == alone.generate(PROMPT, **OPTIONS).logprobs
    out = [[*range(6)], [*range(6, 10)], [10], [11], [12]]
    expected = {2: out, 5: out, 7: [[9], [10], [11], [12]]}
    calls = list(map(json.loads, log.read_text().splitlines()))
    for side in ("encode", "decode"):
        assert expected == {
            cut: [positions for *key, positions in calls if key == [side, cut]] for cut in expected
        }


def test_a_switch_that_a_rank_cannot_make_changes_nothing(ring):
    before = run(ring, "f16")
    register_codec("late", print, print)
    for datatype, kind, message in (
        ("bf16/bf16/late", RingError, "rank 2 lacks the codec 'late' for link 2 -> 0"),
        ("locked", RingError, "rank 1 lacks .* could not be copied .* --comm-plugin"),
        ("f32/f32/f32/f32", InputError, "has 4 types"),
    ):
        with pytest.raises(kind, match=message):
            ring._engine.start().set_comm(CommParams(datatype=datatype))
    assert ring.generate(PROMPT, **OPTIONS).logprobs == before[0]


def test_a_rank_that_lacks_a_codec_says_so_before_it_loads(launch, tiny):
    peers = free_peers(2)
    worker = launch.rank(tiny, 1, peers)
    for datatype, link in ("int8", "0 -> 1"), ("f32/int8", "1 -> 0"):
        head = launch.rank(tiny, 0, peers, *ASK, *INT8, "--comm-datatype", datatype)
        head.ends(1, f"rank 1 lacks the codec 'int8:exact=1' for link {link}", "--comm-plugin")
    assert "loaded layers" not in worker.err


def test_a_head_that_lacks_a_workers_own_codec_says_so_and_a_switch_overrides_it(
    launch, tiny, caplog
):
    peers = free_peers(2)
    worker = launch.rank(tiny, 1, peers, *INT8, "--comm-datatype", "f16/int8")
    with own_registry():
        with pytest.raises(
            RingError, match="rank 0 lacks the codec 'int8:exact=1' for link 1 -> 0"
        ):
            Ring(tiny, peers=peers).generate(PROMPT)
        assert "loaded layers" not in worker.err
        with Ring(tiny, peers=peers, comm_plugin=EXAMPLES[0]) as ring:
            assert [rank.datatype for rank in ring.ranks()] == ["f32", "int8:exact=1"]
            ring._engine.start().set_comm(CommParams())
            assert [rank.datatype for rank in ring.ranks()] == ["f32", "f32"]
    assert "rank 1 drops its own --comm-datatype int8" in caplog.text


def test_workers_may_share_a_codec_that_the_head_lacks_and_a_switch_outlasts_a_loss(launch, tiny):
    peers = free_peers(3)
    first = launch.rank(tiny, 1, peers, *INT8, "--comm-datatype", "int8")
    second = launch.rank(tiny, 2, peers, *INT8)
    with own_registry(), Ring(tiny, peers=peers) as ring:
        assert len(ring.generate(PROMPT, **OPTIONS).logprobs) == 4
        assert [rank.datatype for rank in ring.ranks()] == ["f32", "int8:exact=1", "f32"]
        ring._engine.start().set_comm(CommParams(datatype="f16"))
        second.kill()
        ring.generate(PROMPT, **OPTIONS)
        assert [rank.datatype for rank in ring.ranks()] == ["f16", "f32"]
    first.await_log("the head has overridden this rank's --comm-datatype")


def test_an_installed_codec_needs_no_flag_and_a_broken_neighbour_does_no_harm(
    launch, tiny, tmp_path
):
    modules = {"theirs": EXAMPLES[0].read_text(), "bad": "print('noise')\nraise SystemExit"}
    site = install_package(tmp_path / "site", ["bad = bad", "int8 = theirs"], **modules)
    flags = ("-m", tiny, "--local", 2, *ASK, "--comm-datatype", "int8/int8")
    result = launch(*flags, env={"PYTHONPATH": str(site)}).json()
    assert result["ranks"][1]["activation_bytes_sent"] == 4 * 68


def test_a_script_needs_no_guard_and_a_codec_that_fails_in_a_worker_is_named(tiny, tmp_path):
    script = tmp_path / "study.py"
    script.write_text(
        "import numpy as np, pipeline\n"
        "def decode(payload, context): return np.full((context.rows, context.width), np.nan)\n"
        "pipeline.register_codec('mine', lambda x, context: b'', decode)\n"
        f"pipeline.Ring({tiny!r}, local=2, comm_datatype='mine').generate([1])\n"
    )
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE
    )
    last = done.stderr.splitlines()[-1]
    assert re.search(r"RingError: \S+-1 \(", last)
    assert "the codec 'mine' returned a NaN or an infinity from decode" in last
