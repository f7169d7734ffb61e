"""A bound on the Python that a decode step runs. It counts calls, so it holds on any machine.

The bounds are about a fifth above the counts for a model of 7 layers. The lower ones show that the
engine's threads were counted at all.
"""

import itertools
import os
import threading

import pytest

import pipeline
from pipeline import ContextParams, Ring
from pipeline.cluster.worker.worker import Worker
from tests.processes import PATIENCE, free_peers

PACKAGE = os.path.dirname(pipeline.__file__)
OPTIONS = {"threads": 1, "draft": "none", "prefix_cache": "off"}


@pytest.fixture
def calls_per_token():
    """Counts the calls of the package's functions, on all threads that start from now on."""
    counter = itertools.count()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            next(counter)

    def calls_for(ring, tokens):
        before = next(counter)
        ring.generate([5, 6, 7], temp=0, ignore_eos=True, max_tokens=tokens)
        return next(counter) - before

    def measure(ring):
        # Pings and other timers only add calls, so the least of a few replies is the truest.
        short, long = (min(calls_for(ring, tokens) for _ in range(3)) for tokens in (5, 45))
        return (long - short) / 40

    threading.setprofile(note)
    yield measure
    threading.setprofile(None)


def test_a_token_on_one_rank(tiny, calls_per_token):
    with Ring(tiny, **OPTIONS) as ring:
        assert 50 < calls_per_token(ring) < 290


def test_a_token_on_two_ranks(tiny, calls_per_token):
    peers = free_peers(2)
    params = ContextParams(model=tiny, rank=1, peers=peers, threads=1, once=True)
    worker = threading.Thread(target=lambda: Worker(params, given=()).run(), daemon=True)
    worker.start()
    with Ring(tiny, peers=peers, layer_split="3/4", **OPTIONS) as ring:
        assert 50 < calls_per_token(ring) < 570
    worker.join(PATIENCE)
    assert not worker.is_alive()
