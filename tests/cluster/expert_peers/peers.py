from functools import cache

from pipeline import Ring
from tests.processes import eventually

PROMPT = list(range(5, 75))
GREEDY = {"temp": 0, "ignore_eos": True, "max_tokens": 6}


def start_peer(launch, address, cache_dir, *flags):
    return launch(
        "--role", "worker", "--listen", address, "-t", 1, "--cache-dir", cache_dir, *flags
    )


def bits(done):
    return done.tokens, done.logprobs


@cache
def solo(model, max_tokens=6, **options):
    with Ring(model, threads=1, **options) as ring:
        return bits(ring.generate(PROMPT, **GREEDY | {"max_tokens": max_tokens}))


def peer_reports(ring, rank=0):
    return ring.ranks()[rank].expert_peers


def await_connected(ring, connected=True):
    eventually(lambda: peer_reports(ring)[0]["connected"] == connected, lambda: peer_reports(ring))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
