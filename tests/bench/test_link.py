import contextlib
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.address import Address
from pipeline.cluster.launch.shapers import Shapers
from pipeline.errors import InputError
from pipeline.params.study import LinkShape


@contextlib.contextmanager
def connections(link, count=1):
    """Both ends of each of `count` connections through one proxy."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        shapers = stack.enter_context(Shapers(LinkShape.parse(link)))
        front = shapers.front(Address(*listener.getsockname()))
        pairs = []
        for _ in range(count):
            near = stack.enter_context(socket.create_connection((front.host, front.port), 10))
            pairs.append((near, stack.enter_context(listener.accept()[0])))
        yield pairs


def transfer(routes, data):
    """The time that it takes to send `data` along each (from, to) at once, and close."""

    def send(source):
        source.sendall(data)
        source.shutdown(socket.SHUT_WR)

    def receive(sink):
        with sink.makefile("rb") as file:
            return file.read()

    start = time.monotonic()
    with ThreadPoolExecutor(2 * len(routes)) as pool:
        for source, _ in routes:
            pool.submit(send, source)
        received = list(pool.map(receive, [sink for _, sink in routes]))
    elapsed = time.monotonic() - start
    assert received == [data] * len(routes)
    return elapsed


@pytest.mark.parametrize(
    ("text", "shape"),
    [("50mbit,5ms", (50e6, 0.005)), ("1Gbit", (1e9, 0)), ("500kbit, 250us", (5e5, 0.00025))],
)
def test_parse(text, shape):
    assert LinkShape.parse(text) == LinkShape(*shape)


@pytest.mark.parametrize("text", ["", "50", "5ms", "0mbit", "50mbit,5", "-5mbit", "1mbit,9s"])
def test_a_bad_link_is_refused(text):
    with pytest.raises(InputError, match="is not a rate"):
        LinkShape.parse(text)


@pytest.mark.slow
@pytest.mark.parametrize("megabits", [5, 1000])
@pytest.mark.parametrize("step", [1, -1])
def test_data_arrives_whole_and_no_faster_than_the_rate(megabits, step):
    data = random.randbytes(megabits * 125_000 // 10)
    with connections(f"{megabits}mbit,20ms") as [ends]:
        assert transfer([ends[::step]], data) >= 0.12


@pytest.mark.slow
def test_connections_share_the_rate():
    with connections("8mbit", count=2) as pairs:
        assert transfer(pairs, random.randbytes(100_000)) >= 0.2


@pytest.mark.slow
def test_a_round_trip_takes_both_delays():
    with connections("1gbit,50ms") as [(near, far)]:
        assert transfer([(near, far)], b"x") + transfer([(far, near)], b"y") >= 0.1


@pytest.mark.slow
def test_a_receiver_that_stalls_holds_up_the_sender():
    with connections("10gbit") as [(near, _)]:
        near.settimeout(0.5)
        with pytest.raises(TimeoutError):
            near.sendall(bytes(64 << 20))
