"""A group's connections admit only its members, hide and guard what they carry, and never hang."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.cluster.transport import group_link
from pipeline.errors import GroupError
from pipeline.system import watchdog
from tests.groups import SECRET, connected, listening


def join(own, address, secret=SECRET, listener=None, patience_s=30):
    members = [group_link.Member(f"member {i}", address) for i in range(2)]
    return group_link.connect(own, members, secret, listener, True, patience_s, lambda: None)


def test_strangers_neither_join_nor_keep_a_member_out():
    listener, address = listening()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(join, 1, address, listener=listener)
        silent, noisy = (socket.create_connection(address) for _ in range(2))
        noisy.sendall(b"GET / HTTP/1.1\r\n" * 9)
        with pytest.raises(GroupError, match=r"member 1 cannot be reached .* not that rank"):
            join(0, address, bytes(32), patience_s=0.05)
        join(0, address).send([1], b"hello")
        assert waiting.result().receive(0) == b"hello"
    for one in silent, noisy, listener:
        one.close()


def test_a_closed_port_is_named_with_what_to_do():
    listener, address = listening()
    listener.close()
    with pytest.raises(GroupError, match=rf"exchange port, {address}: .* --exchange-port"):
        join(0, address, patience_s=0.05)


@pytest.fixture(params=[True, False], ids=["aes", "chacha"])
def remote(request, monkeypatch):
    """A pair that takes its connection to leave the machine."""
    has_aes = request.param and group_link._has_aes()
    monkeypatch.setattr(group_link, "_has_aes", lambda: has_aes)
    monkeypatch.setattr(group_link, "is_loopback", lambda host: False)
    return connected(2)


def intercepted(sender, receiver, message):
    sender.send([receiver.own], message)
    wire = receiver.socket_to(sender.own)
    wire.setblocking(True)
    frame = wire.recv(1 << 16)
    wire.setblocking(False)
    return frame


def test_only_a_link_that_leaves_the_machine_is_encrypted(remote, monkeypatch):
    first, second = remote
    second.send([0], b"an answer")
    assert first.receive(1) == b"an answer"
    frames = [intercepted(first, second, b"private words") for _ in range(2)]
    assert b"private" not in b"".join(frames)
    assert frames[0] != frames[1]
    monkeypatch.undo()
    assert b"private words" in intercepted(*connected(2), b"private words")


@pytest.mark.parametrize("how", ["changed", "repeated", "reflected"])
def test_a_message_that_was_tampered_with_is_refused(remote, how):
    first, second = remote
    frame = bytearray(intercepted(first, second, b"twelve bytes"))
    sender, receiver = (second, first) if how == "reflected" else (first, second)
    frame[6] ^= how == "changed"
    sender.socket_to(receiver.own).sendall(frame * 2)
    if how == "repeated":
        assert receiver.receive(0) == b"twelve bytes"
    with pytest.raises(GroupError, match="damaged message"):
        receiver.receive(sender.own)


def test_a_message_past_the_limit_is_refused_by_its_length():
    first, second = connected(2)
    first.socket_to(1).sendall(b"\xff\xff\xff\x7f")
    with pytest.raises(GroupError, match=r"member 0 .* damaged"):
        second.receive(0)


def test_a_wait_ends_when_either_side_closes_or_stays_silent(monkeypatch):
    for closing in range(2):
        pair = connected(2)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(pair[0].receive, 1)
            pair[closing].close()
            with pytest.raises(GroupError, match="member 1 is lost to its group"):
                waiting.result()
    monkeypatch.setattr(watchdog, "allowance", lambda: 0.01)
    pair = connected(2)
    with pytest.raises(GroupError, match="has sent nothing"):
        pair[0].receive(1)
