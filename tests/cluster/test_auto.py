"""--comm-datatype auto: its arithmetic, its probe on a pretended link, and real rings."""

import logging
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import CommParams, ContextParams, Ring
from pipeline.bench.ring_runs import open_ring
from pipeline.cluster.launch import local
from pipeline.cluster.launch.shapers import Shapers
from pipeline.cluster.transport import link_codecs
from pipeline.comm.codecs import auto, shaped
from pipeline.comm.codecs.auto import UNFITTED_LADDER, Choice, Compute, LinkWatch, choose
from pipeline.comm.probe import LinkSpeed, measure
from pipeline.engine.lifecycle import link_statistics
from tests.processes import GREEDY, eventually, free_peers

SIZES = {"f32": 4000, "f16": 2000, "rot6": 812, "rot4": 562}
RANKS = [Compute(0.001, 0.008), Compute(0.002, 0.012)]  # prefill has 2 ms, and decode 1 ms a link


def chosen(rate, delay=0.0):
    return choose(RANKS, [LinkSpeed(rate, delay)] * 2, SIZES)[0]


@pytest.mark.parametrize(
    ("rate", "delay", "prefill", "decode"),
    [
        (1e9, 0, "f32", "f32"),
        (3e6, 0, "f32", "f16"),
        (1.1e6, 0, "f16", "rot6"),
        (1.1e6, 0.04, "f16", "f32"),  # a long delay dwarfs the transfer
        (5e5, 0, "rot6", "rot4"),
        (3e5, 0, "rot4", "rot4"),
        (1e3, 0, "rot4", "rot4"),
    ],
)
def test_the_most_exact_type_that_hides_is_chosen(rate, delay, prefill, decode):
    assert chosen(rate, delay)[:2] == (prefill, decode)


@given(st.floats(1, 1e11), st.floats(1, 1e3))
def test_a_faster_link_is_never_less_exact(rate, factor):
    for slow, fast in zip(chosen(rate)[:2], chosen(rate * factor)[:2], strict=True):
        assert UNFITTED_LADDER.index(fast) <= UNFITTED_LADDER.index(slow)


def test_each_link_has_its_own_choice_and_reason():
    fast, slow = choose(RANKS, [LinkSpeed(1.25e8, 0.001), LinkSpeed(1e5, 0.004)], SIZES)
    assert fast == Choice(
        "f32",
        "f32",
        "1,000 Mbit/s, 1 ms delay; prefill sends a token in 0.032 ms, within 2 ms of compute; "
        "decode in 0.032 ms, within 1.25 ms allowed of a 25 ms step",
    )
    assert slow[:2] == ("rot4", "rot4")
    assert "5.62 ms, at the floor but over 2 ms" in slow.reason


@pytest.mark.parametrize(
    ("rate", "delay", "most_s"),
    [(1e9, 5e-5, 0.02), (1e7, 1e-3, 0.5), (6e5, 5e-3, 0.6), (1e6, 0.3, 4.5), (1250, 0.05, 3.5)],
)
def test_the_probe_finds_rate_and_delay_in_bounded_time_despite_a_stall(rate, delay, most_s):
    times = []

    def round_trip(size):
        stall = 0.1 if size and len(times) == 6 else 0
        times.append(2 * delay + size / rate + stall)
        return times[-1]

    assert measure(round_trip, lambda: sum(times)) == pytest.approx((rate, delay))
    assert sum(times) < most_s + 0.1


def test_only_a_large_change_that_lasts_is_acted_on_and_then_it_holds():
    watch = LinkWatch(LinkSpeed(100, 0.01), 0)

    def read(rate):
        now = watch.due
        return watch.has_changed(LinkSpeed(rate, 0.01), now), watch.due - now

    assert [read(rate) for rate in (60, 190, 60)] == [(False, auto.LOOK_EVERY_S)] * 3
    assert not any(read(rate)[0] for rate in (10, 100, 10, 900, 10, 100))
    assert [read(10), read(12)] == [(False, auto.CONFIRM_AFTER_S), (True, auto.HOLD_S)]
    assert watch.speed.bytes_per_s == 12
    assert not any(read(rate)[0] for rate in (10, 10))


def test_on_loopback_it_stays_exact_and_says_so(launch, tiny, alone):
    run = launch("-m", tiny, "--local", 2, *GREEDY, "-n", 5, "--json", "--comm-datatype", "auto")
    result, expected = run.json(), alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=5)
    assert result["logprobs"] == expected.logprobs
    head, last = result["ranks"]
    line = f"auto: link 0 -> 1 sends f32 for prefill and f32 for decode ({head['datatype_reason']})"
    assert line in run.err
    assert run.err.count("auto:") == 1
    assert (head["datatype"], last["datatype"], last["datatype_reason"]) == ("auto", "f32", "")
    assert head["activation_bytes_sent"] == 4 * 64 * (len(expected.prompt_tokens) + 4)


@pytest.fixture(scope="module")
def slow_ring(tiny):
    params = ContextParams.of(
        model=tiny, local=2, threads=1, chunk_size=4, comm_datatype="f16/auto"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link_statistics, "TOKENS", 4)
        patch.setattr(link_statistics.StatisticsSource, "_rounds", 1)
        with open_ring(ContextParams.of(**params.as_options() | {"link": "200kbit,1ms"})) as ring:
            yield ring


def test_on_a_slow_link_it_comes_down_to_the_floor(slow_ring):
    fixed, automatic = slow_ring.ranks()
    assert (fixed.prefill_datatype, fixed.decode_datatype) == ("f16", "f16")
    assert (automatic.prefill_datatype, automatic.decode_datatype) == ("shaped:bits=4",) * 2


@pytest.mark.slow
def test_it_follows_a_link_that_changes_and_uses_rot_without_the_c(tiny, alone, monkeypatch):
    monkeypatch.setattr(shaped, "is_built", lambda: False)  # on the head alone
    for name in "LOOK_EVERY_S", "CONFIRM_AFTER_S", "HOLD_S":
        monkeypatch.setattr(auto, name, 0)
    options = {"local": 2, "threads": 1, "comm_datatype": "auto", "peer_timeout": 4}
    ask = {"temp": 0, "max_tokens": 3, "ignore_eos": True}
    prompt, made = list(range(1, 80)), []
    monkeypatch.setattr(local, "Shapers", lambda shape: made.append(Shapers(shape)) or made[0])
    with open_ring(ContextParams.of(model=tiny, link="200kbit,1ms", **options)) as ring:
        assert ring.ranks()[0].prefill_datatype == "rot4"
        lossy = ring.generate(prompt, **ask).logprobs
        made[0].set_shaping(False)
        eventually(lambda: ring.ranks()[0].decode_datatype == "f32", ring.ranks)
        assert ring.generate(prompt, **ask).logprobs == alone.generate(prompt, **ask).logprobs
        assert lossy != alone.generate(prompt, **ask).logprobs


@pytest.mark.slow
def test_after_a_loss_no_request_waits_for_a_fit(launch, tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(auto, "LOOK_EVERY_S", 0)
    monkeypatch.setattr(link_statistics, "TOKENS", 4)
    monkeypatch.setattr(link_statistics.StatisticsSource, "_rounds", 1)
    monkeypatch.setattr(
        link_codecs, "choose", lambda ranks, links, sizes: [floor(sizes)] * len(links)
    )
    sample, is_fitting, is_asked = link_statistics._sample, threading.Event(), threading.Event()

    def floor(sizes):
        return Choice(*[[*sizes][-1]] * 2, "why")

    def held(*arguments):
        is_fitting.set()
        assert is_asked.wait(20)
        return sample(*arguments)

    def sent():
        return ring.ranks()[0].decode_datatype

    peers = free_peers(3)
    workers = [launch("--rank", rank, "--peers", ",".join(peers), "-t", 1) for rank in (1, 2)]
    options = {"threads": 1, "comm_datatype": "auto", "cache_dir": str(tmp_path)}
    ask = {"temp": 0, "max_tokens": 3, "ignore_eos": True}
    caplog.set_level(logging.INFO, "pipeline")
    with Ring(tiny, peers=peers, layer_split="2/3/2", **options) as ring:
        assert sent() == "shaped:bits=4"
        monkeypatch.setattr(link_statistics, "_sample", held)
        workers[0].kill()
        resumed = ring.generate([1, 2, 3], **ask).logprobs
        assert "sends rot4" in caplog.text
        assert is_fitting.wait(20)
        generation = ring.stream([1, 2, 3], **ask)
        is_asked.set()
        assert generation.result().logprobs == resumed
        assert "16 of 64 tokens when it broke off" in caplog.text
        eventually(lambda: sent() == "shaped:bits=4", ring.ranks)
        assert ring.generate([1, 2, 3], **ask).logprobs != resumed


def test_neighbours_never_change_how_a_request_is_coded(slow_ring, monkeypatch, caplog):
    engine = slow_ring.start()
    choice = Choice("shaped:bits=4", "f16", "why")
    monkeypatch.setattr(engine._builder.codecs, "_choose", lambda plan, ladder: [choice] * 2)
    with caplog.at_level(logging.INFO, "pipeline"):
        for datatype in ("auto", "f32", "auto"):  # as in a sweep, which hears of it once
            engine.set_comm(CommParams(datatype=datatype))
    line = "auto: link 0 -> 1 sends shaped:bits=4 for prefill and f16 for decode (why)"
    assert [one for one in caplog.messages if "link 0" in one] == [line]
    # Alone, the first prompt ends with a chunk of one token. Together, the others do.
    prompts = [list(range(1, 1 + length)) for length in (5, 4, 8)]
    options = {"temp": 0, "max_tokens": 3, "ignore_eos": True}
    before = slow_ring.ranks()[0].activation_bytes_sent
    solo = [slow_ring.generate(prompt, **options).logprobs for prompt in prompts]
    sent = slow_ring.ranks()[0].activation_bytes_sent - before
    assert sent == 17 * shaped.row_bytes(4, 64) + 6 * 128
    together = [slow_ring.stream(prompt, **options) for prompt in prompts]
    assert [generation.result().logprobs for generation in together] == solo
