"""SmolLM2-135M in Q8_0, with PoCL as its GPU, gives the CPU's tokens and logprobs."""

import pytest

from pipeline import Ring
from tests.engine.oracles import be_eager
from tests.processes import free_peers

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
REPEATING = "red, green, blue, black, white, red, green, blue, black, white, red,"
GREEDY = {"temp": 0, "ignore_eos": True}
LOAD_S = 300  # with kernels to compile


@pytest.fixture(scope="module")
def cpu():
    with Ring(MODEL, quant="q8_0", device="cpu", threads=1, draft="none") as ring:
        yield ring


def test_two_local_ranks_on_opencl_answer_as_the_cpu_does(on_pocl, cpu, launch):
    flags = "--quant", "q8_0", "--local", 2, "--device", on_pocl, "-p", QUESTION
    run = launch("-m", MODEL, *flags, "--seed", 1, "-n", 6, "--json")
    run.wait(LOAD_S)
    result, wanted = run.json(), cpu.generate(QUESTION, seed=1, max_tokens=6)
    assert [rank["backend"] for rank in result["ranks"]] == ["gpu", "gpu"]
    assert (result["tokens"], result["logprobs"]) == (wanted.tokens, wanted.logprobs)


def test_a_mixed_ring_with_drafts_loses_a_rank_and_changes_no_bit(
    on_pocl, cpu, launch, monkeypatch
):
    wanted = cpu.generate(REPEATING, raw=True, max_tokens=32, **GREEDY)
    peers = free_peers(3)
    launch.rank(MODEL, 1, peers, "--device", on_pocl)
    doomed = launch.rank(MODEL, 2, peers, "--device", "cpu")
    be_eager(monkeypatch)
    options = {"quant": "q8_0", "threads": 1, "draft": "lookup", "draft_depth": 2}
    with Ring(MODEL, device="cpu", peers=peers, layer_split="20/5/5", **options) as ring:
        assert [rank.backend for rank in ring.ranks()] == ["native", "gpu", "native"]
        reply = ring.stream(REPEATING, raw=True, max_tokens=32, **GREEDY)
        pieces = iter(reply)
        next(pieces)
        doomed.kill()
        done = reply.result()
        assert ([rank.backend for rank in ring.ranks()], ring.recoveries) == (["native", "gpu"], 1)
    assert (done.tokens, done.logprobs) == (wanted.tokens, wanted.logprobs)
    assert done.accepted_tokens > 0
