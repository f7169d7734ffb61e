import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pipeline.bench.params import SpeedParams
from pipeline.bench.process import Child
from pipeline.bench.speed.llama_cpp import LlamaCpp, Tuner, candidates, find_programs
from pipeline.errors import InputError, PipelineError
from pipeline.params.study import LinkShape
from tests.bench import stand_in_llama
from tests.bench.stand_in_llama import CLIENT, calls

PROMPT, STREAMS, DEPTH = WORKLOADS = SpeedParams(depth=4096).workloads()
FLASH = ("-fa", "on")


def llama(folder, servers=0, link=None, timeout_s=30.0, **programs):
    found = find_programs(stand_in_llama.install(folder, **programs), WORKLOADS, rpc=True)
    return LlamaCpp(found, Path("a model.gguf"), 3, "f16", servers, link, timeout_s)


def still_alive(folder):
    return [call for call in calls(folder) if psutil.pid_exists(int(call[0]))]


@pytest.mark.slow
def test_each_workload_runs_at_our_positions(tmp_path):
    peer = llama(tmp_path)
    prompt, streams, depth = (peer.run(workload, FLASH) for workload in WORKLOADS)
    assert prompt.sample == pytest.approx({"prefill": 200, "first_token": 2.56, "decode": 20})
    assert streams.sample == pytest.approx({"streams": 20})
    assert depth.sample == pytest.approx({"depth_prefill": 200, "depth_decode": 20})
    assert "-m 'a model.gguf' -t 3 -ctk f16 -ctv f16 -npp 512 -ntg 128 -npl 1" in prompt.commands[0]
    assert "-npp 32 -ntg 128 -npl 8 -c 1280" in streams.commands[0]
    assert "-d 4096 -p 512 -n 128" in depth.commands[0]


@pytest.mark.slow
def test_each_measure_gets_its_best_settings_and_losers_drop_out(tmp_path):
    tuner = Tuner(PROMPT, candidates(PROMPT, SpeedParams(), False, "f16"), llama(tmp_path))
    for _ in range(3):
        tuner.run_round()
    on, off = ("-fa", "on", "-ub", "512"), ("-fa", "off", "-ub", "512")
    assert [tuner.winner(measure) for measure in PROMPT.measures] == [on, on, off]
    assert sorted(map(len, tuner.runs.values())) == [1, 1, 3, 3]


def test_settings_can_be_fixed_and_a_quantised_cache_keeps_flash_attention():
    fixed = SpeedParams(against=Path(), against_flash_attn="off", against_ubatch=48)
    assert candidates(PROMPT, fixed, True, "f16") == [("-fa", "off", "-ub", "48")]
    assert {settings[:2] for settings in candidates(DEPTH, SpeedParams(), True, "q8_0")} == {FLASH}


@pytest.mark.slow
def test_a_split_by_tensor_that_fails_is_left_out(tmp_path, caplog):
    settings_to_try = candidates(DEPTH, SpeedParams(), True, "f16")
    tuner = Tuner(DEPTH, settings_to_try, llama(tmp_path, servers=2))
    tuner.run_round()
    assert list(tuner.runs) == settings_to_try[:-1]
    assert "cannot be split by tensor" in caplog.text
    assert not still_alive(tmp_path)


@pytest.mark.slow
def test_links_are_shaped_after_loading_only(tmp_path):
    """The stand-in reports a round trip before its table, and one after, as its two rates."""
    trip = "t = time.time(); links[1].send(b'x'); links[1].recv(1); {} = time.time() - t + 1\n"
    client = CLIENT.replace("# MEASURE", "time.sleep(0.2)\n" + trip.format("decode"))
    client = client.replace('if "-d" in', trip.format("prefill") + 'if "-d" in')
    run = llama(tmp_path, 2, LinkShape(1e6, 0.25), client=client).run(PROMPT, FLASH)
    assert run.sample["prefill"] < 1.5 <= run.sample["decode"]
    assert len(run.commands) == len(run.usages) == 3
    assert run.commands[-1].startswith("GGML_RPC_NO_COMM=1 ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("programs", "message"),
    [
        ({"client": "sys.exit('out of memory')"}, "(?s)ended with status 1.*out of memory"),
        ({"client": "os.kill(os.getpid(), 9)"}, "ended with signal 9"),
        ({"client": "print('hello')"}, "(?s)no usable result.*hello"),
        ({"client": CLIENT.replace("4/4", "3/4")}, "did not put all the layers"),
        ({"client": CLIENT.replace("RPC0[{endpoint}]", "CPU")}, "did not put all the layers"),
        ({"server": "sys.exit('no device')"}, "(?s)did not start listening.*no device"),
    ],
)
def test_a_failure_shows_the_last_output_and_leaves_nothing(tmp_path, programs, message):
    with pytest.raises(PipelineError, match=message):
        llama(tmp_path, servers=2, **programs).run(PROMPT, FLASH)
    assert not still_alive(tmp_path)


@pytest.mark.slow
def test_a_hang_is_ended(tmp_path):
    peer = llama(tmp_path, timeout_s=1, client="print('loading', flush=True); time.sleep(60)")
    with pytest.raises(PipelineError, match=r"(?s)did not finish in 1 s.*loading"):
        peer.run(PROMPT, FLASH)
    assert not still_alive(tmp_path)


def test_a_missing_program_is_named(tmp_path):
    (stand_in_llama.install(tmp_path) / "build/bin/ggml-rpc-server").unlink()
    assert set(find_programs(tmp_path / "build", [DEPTH], rpc=False)) == {"llama-bench"}
    with pytest.raises(InputError, match=r"no ggml-rpc-server.*GGML_RPC=ON"):
        find_programs(tmp_path, [DEPTH], rpc=True)


@pytest.mark.slow
def test_peak_memory_is_the_program_s_own():
    _ballast = b"x" * (128 << 20)
    with Child([sys.executable, "-IS", "-c", "b'x' * (48 << 20)"]) as child:
        assert 48 << 20 < child.finish(30, print).peak_rss_bytes < 96 << 20


@pytest.mark.slow
def test_nothing_outlives_a_killed_bench():
    script = """
import time
from pipeline.address import Address
from pipeline.bench.process import Child
from pipeline.cluster.launch.shapers import Shapers
from pipeline.params.study import LinkShape
from pipeline.bench.process import Subprocess
Child(["sleep", "60"])
shapers = Shapers(LinkShape(1e6, 0))
shapers.front(Address("127.0.0.1", 1))
with Subprocess("It") as process:
    process.call(time.time)
    print(flush=True)
    process.call(time.sleep, 60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as bench:
        bench.stdout.readline()
        children = psutil.Process(bench.pid).children(recursive=True)
        bench.kill()
    assert len(children) >= 4
    assert not stand_in_llama.still_running(children)
