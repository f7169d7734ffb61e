"""Experts that the C shares with peers give the bits of a rank that runs them all."""

import struct
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from pipeline.errors import GroupError, WireError
from pipeline.kernels.expert_exchange import Answerer, Exchange, Held, run_shared
from pipeline.kernels.interface import ExpertBiases, Mlp, Routing
from pipeline.kernels.native import NativeOps
from tests.groups import connected
from tests.kernels.random_weights import random_matrix

COUNT, USED, HIDDEN, LAYER = 12, 5, 64, 3


def holding(ids=range(COUNT)):
    ops = NativeOps(1)
    shapes = [(96, HIDDEN), (96, HIDDEN), (HIDDEN, 96)]
    mlps = [
        Mlp(*(ops.matrix(random_matrix("Q4_0", *s, 3 * e + i)[0]) for i, s in enumerate(shapes)))
        if e in ids
        else None
        for e in range(COUNT)
    ]
    experts = ops.expert_set(mlps, ExpertBiases())
    return ops, experts, Held(ops.context, experts.handle, USED, HIDDEN)


@pytest.fixture
def peer():
    """Starts a peer with these experts, whose answers pass through `tamper`."""
    groups = []

    def start(ids, tamper=lambda answer: answer):
        (ours, theirs), answerer = connected(2), Answerer({LAYER: holding(ids)[2]})

        def serve():
            with suppress(GroupError):
                while answer := tamper(answerer.answer(theirs.receive(0))):
                    theirs.send([0], answer)
            theirs.close()

        threading.Thread(target=serve, daemon=True).start()
        groups.append(ours)
        exchange = Exchange()
        exchange.use(ours)
        return exchange, ids

    yield start
    for group in groups:
        group.close()


def assert_exact(peers, sizes):
    (ops, experts, held), random = holding(), np.random.default_rng(0)
    for tokens in sizes:
        x = random.standard_normal((tokens, HIDDEN), np.float32)
        routes = ops.route(x[:, :COUNT].copy(), Routing(COUNT, USED))
        alone = ops.run_experts(x, experts, routes, x.copy())
        assert np.array_equal(run_shared(held, LAYER, peers, x, routes, x.copy()), alone)


@pytest.mark.parametrize("cuts", [[range(COUNT)], [range(3), range(3, 7), range(7, COUNT)]])
def test_any_peers_and_batch(peer, cuts):
    peers = [peer(ids) for ids in cuts]
    assert_exact(peers, [1, 2, 5, 8, 17, 32] * 3)  # the first of each size is dealt evenly
    assert all(one.traffic.jobs >= 3 and not one.traffic.has_failed for one, _ in peers)


@pytest.mark.parametrize("tamper", [lambda a: None, lambda a: a[:-1], lambda a: bytes(a) * 2])
def test_a_peer_that_hangs_up_or_answers_amiss_changes_nothing(peer, tamper):
    bad, good = peer(range(6), tamper), peer(range(6, COUNT))
    assert_exact([bad, good], [4, 1, 9])
    assert (bad[0].traffic.jobs, bad[0].traffic.has_failed) == (0, True)
    assert not good[0].traffic.has_failed


def test_a_peer_that_does_not_pay_is_left_out_but_tried_again(peer):
    slow = peer(range(COUNT), lambda answer: time.sleep(0.2) or answer)
    assert_exact([slow], [1] * 300)
    assert slow[0].traffic.jobs == 2


@pytest.mark.parametrize(
    ("layer", "ids", "runs", "spare"),
    [
        (0, [0, 1, 2, 3, 4], [1] * 5, b""),
        (LAYER, [0, 1, 2, 3, 6], [1] * 5, b""),
        (LAYER, [0, 1, 2, 4, 3], [1] * 5, b""),
        (LAYER, [-1, 1, 2, 3, 4], [0, 1, 1, 1, 1], b""),
        (LAYER, [0, 1, 2, 3, COUNT], [1, 1, 1, 1, 0], b""),
        (LAYER, [0, 1, 2, 3], [1] * 4, b""),
        (LAYER, [0, 1, 2, 3, 4], [1] * 5, b"\0"),
    ],
)
def test_a_job_that_does_not_fit_is_refused(layer, ids, runs, spare):
    def job(layer, ids, runs):
        routes = np.int32(ids).tobytes() + bytes(4 * len(ids) + 4 * HIDDEN)
        return bytearray(struct.pack("<III", layer, 1, len(ids)) + routes + bytes(runs))

    answerer = Answerer({LAYER: holding(range(6))[2]})
    assert len(answerer.answer(job(LAYER, [0, 1, 2, 3, 9], [1, 1, 1, 1, 0]))) == 1 + HIDDEN
    with pytest.raises(WireError):
        answerer.answer(job(layer, ids, runs) + spare)
