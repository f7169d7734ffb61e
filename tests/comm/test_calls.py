import threading
import time

import numpy as np
import pytest

from pipeline import CommParams, RingError, recv_tensors, send_tensors
from pipeline.comm.calls import Call, CallRefused
from pipeline.comm.keys import ClusterKey
from tests.ports import echo_port, free_address

KEY = ClusterKey(bytes(range(32)))


@pytest.mark.parametrize("key", [None, KEY])
def test_a_call_carries_messages_and_tensors(key):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    with echo_port(key) as (address, _), Call(str(address), key, 30) as call:
        assert call.ask("echo", {"n": 1}).meta == {"n": 1}
        send_tensors(call, "echo", {"x": x}, CommParams(datatype="f16"))
        assert np.array_equal(recv_tensors(call).tensors["x"], x)
        with pytest.raises(TimeoutError):
            recv_tensors(call, 0)
        for number in range(200):  # more than its queue holds
            call.send_frames([b"echo", memoryview(bytes([number]) * 5000)])
        assert [call.receive_frames()[1][-1] for _ in range(200)] == list(range(200))


def test_a_closed_port_is_an_error_unless_the_call_is_patient():
    address = free_address()
    with Call(address, None, 600) as call, pytest.raises(RingError, match="no rank listens"):
        call.ask("echo")
    with Call(address, None, 0.1, patient=True) as call, pytest.raises(RingError, match="within"):
        call.ask("echo")
    with Call(address, None, 30, patient=True) as call:
        call.send("echo")
        assert not call.poll(50)
        with echo_port(address=address):
            assert call.receive().tag == "echo"


def test_after_silence_no_late_answer_is_taken_for_the_next():
    with echo_port() as (address, _), Call(address, None, 30, name="the peer") as call:
        call.ask("echo")
        call.send("unanswered")
        call.timeout = 0.05
        with pytest.raises(RingError, match=r"the peer gave no answer within 0\.05 s"):
            call.receive()
        with pytest.raises(RingError, match="gave no answer"):
            call.ask("echo")


def test_pongs_keep_a_slow_answer_alive_and_are_skipped():
    def check():
        if heard.count("ping") == 5:  # so more than the timeout has passed
            heard.append("ping")
            call.send("echo")

    with echo_port() as (address, heard), Call(address, None, 1, check, keep_alive=True) as call:
        assert call.receive().tag == "echo"
        assert heard.count("ping") > 5


def test_last_words_are_read_before_a_disconnection_is_raised():
    with echo_port() as (address, heard):
        call = Call(address, None, 600)
        call.send("echo")
        while not heard:
            time.sleep(0.01)
    with call:
        assert call.receive().tag == "echo"
        with pytest.raises(RingError, match="its connection closed"):
            call.receive()


def test_a_restarted_rank_is_not_mistaken_for_the_old_one():
    with echo_port() as (address, _):
        call = Call(address, None, 600)
        call.ask("echo")
    with call, echo_port(address=address) as (_, heard):
        while not heard:
            call.send("echo")
            time.sleep(0.1)
        with pytest.raises(RingError, match="its connection closed"):
            call.receive()


def test_check_stops_a_wait():
    def check():
        raise threading.BrokenBarrierError

    with (
        echo_port() as (address, _),
        Call(address, None, 600, check) as call,
        pytest.raises(threading.BrokenBarrierError),
    ):
        call.ask("unanswered")


@pytest.mark.parametrize("key", [None, KEY])
def test_an_address_that_is_not_admitted_is_told_so(key):
    with (
        echo_port(key, admits=lambda ip: False) as (address, heard),
        Call(address, key, 600) as call,
        pytest.raises(CallRefused, match="does not admit this machine's address"),
    ):
        call.ask("echo")
    assert not heard


def test_another_version_is_named():
    with echo_port() as (address, _), Call(address, None, 30) as call:
        call.send_frames([b"echo", b"\x81\xa7version\x63"])
        with pytest.raises(CallRefused, match="protocol version 99 there"):
            call.receive()
