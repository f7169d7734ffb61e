"""Workers that have neither a model nor --peers, and heads that have only --listen."""

import psutil
import pytest

from pipeline import ContextParams, InputError, Ring, RingError
from pipeline.comm.calls import Call
from tests import tiny_models
from tests.processes import free_peers

GREEDY = {"temp": 0, "max_tokens": 12, "ignore_eos": True}
PROMPT = "the user is in the room"


def test_one_ring_after_another_on_the_same_bare_workers_and_port(launch, tiny, alone, tmp_path):
    own, *engines = free_peers(3)
    for address in engines:
        launch("--role", "worker", "--listen", address, "-t", 1, "--cache-dir", tmp_path / "cache")
    other = tiny_models.save_safetensors(tiny_models.build("qwen2"), tmp_path / "other")
    options = {"combined_split_mode": "layer", "rpc_engine": engines, "listen": own, "threads": 1}
    with Ring(other, threads=1) as ring:
        expected = {other: ring.generate(PROMPT, **GREEDY), tiny: alone.generate(PROMPT, **GREEDY)}
    for model, done in expected.items():
        with Ring(model, combined_tensor_split="1/1/1", **options) as ring:
            assert ring.generate(PROMPT, **GREEDY).logprobs == done.logprobs
            assert all(rank.weight_bytes_received for rank in ring.ranks()[1:])


def test_an_unreachable_engine_fails_the_start(tiny):
    options = {"combined_split_mode": "layer", "rpc_engine": free_peers(1), "connect_timeout": 0.2}
    with pytest.raises(
        RingError, match=r"no answer within --connect-timeout of 0\.2 s from rank 1"
    ):
        Ring(tiny, **options).generate(PROMPT)


@pytest.mark.parametrize("options", [{}, {"local": 2}])
def test_a_head_answers_on_listen_but_never_answers_an_answer(tiny, options):
    (address,) = free_peers(1)
    with Ring(tiny, listen=address, threads=1, **options), Call(address, None, 30) as call:
        for answer in ("NOT_IMPLEMENTED", "pong", "refused"):
            call.send(answer)
        unknown = call.ask("\x7e")
        assert (unknown.tag, unknown.meta) == ("NOT_IMPLEMENTED", {"tag": "\x7e"})


@pytest.mark.slow
def test_sixteen_local_ranks_equal_one_and_outlive_some(tmp_path, monkeypatch):
    model = tiny_models.build("llama", num_hidden_layers=16)
    path, others = tiny_models.save_safetensors(model, tmp_path), psutil.Process().children()
    with Ring(path, threads=1) as alone, Ring(path, local=16, peer_timeout=60) as ring:
        expected = alone.generate(PROMPT, **GREEDY).logprobs
        assert (ring.generate(PROMPT, **GREEDY).logprobs, len(ring.ranks())) == (expected, 16)
        monkeypatch.setattr("pipeline.cluster.launch.local.WorkerProcess.start", lambda self: None)
        for worker in [one for one in psutil.Process().children() if one not in others][::5]:
            worker.kill()
        assert (ring.generate(PROMPT, **GREEDY).logprobs, len(ring.ranks())) == (expected, 13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"role": "worker"}, "needs --listen PORT"),
        ({"role": "worker", "peers": "a:1,b:1"}, "needs its --rank"),
        ({"role": "worker", "local": 2}, "--role worker conflicts with --local"),
        ({"role": "head", "peers": "a:1,b:1", "rank": 1}, "--role head conflicts with --rank"),
        ({"role": "standalone", "local": 2}, "--role standalone conflicts with --local"),
        ({"join": True, "discover": True}, "--join conflicts with --discover"),
        ({"discover": True, "layer_split": "1"}, "--discover conflicts with --layer-split"),
    ],
)
def test_roles_that_conflict_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ContextParams.of(model="m", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"listen": "0.0.0.0:7000"}, "needs --allow-from"), ({"discover": True}, "--cluster-key")],
)
def test_a_port_that_would_be_open_to_all_is_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        Ring(tiny, **options).generate(PROMPT)
