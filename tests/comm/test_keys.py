import codecs
import contextlib
import json
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time

import pytest
import zmq
from zmq.utils import z85

from pipeline import ContextParams, InputError, RingError
from pipeline.address import Address
from pipeline.comm.calls import Call, CallRefused
from pipeline.comm.handshake import Dealer, Refusal, new_monitor, read_monitor
from pipeline.comm.keys import KEY_VARIABLE, ClusterKey, find_key, key_of, published_key
from pipeline.comm.reactor import Changed, Reactor, Received
from pipeline.comm.wire import FRAGMENT_BYTES
from tests.ports import echo_port, free_address
from tests.processes import GREEDY, PATIENCE, ROOT, eventually, free_peers

STORED = "pipeline-key-1-000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f630dcd29"
KEY, OTHER = ClusterKey(bytes(range(32))), ClusterKey(bytes(32))


def saved(folder, data=STORED, name="cluster.key"):
    path = folder / name
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    path.chmod(0o600)
    return str(path)


def keygen(*words):
    command = [sys.executable, "-m", "cli.ctl", "keygen", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, umask=0, check=False)


def test_format_1_gives_these_keys_in_every_release():
    key = ClusterKey.parse(STORED, "it")
    assert key.reveal() == KEY.reveal() == STORED
    assert repr(key) == "ClusterKey(34fa527b)"
    assert key._port_public == b"}Wijslfu5JSK@A(dMBlP=dO[[[*A{Bx&H@]4g+/:"
    assert published_key()._port_public == b"K@p]5=Ijv1}{E#iL!%B@./64F1lPT#b*SM]Ccixk"
    assert key._caller_public == b":KtqpR4(]OB@BACTaZ)#@*cY?A^Xu!SAB8y{A}*="


def test_keygen_makes_a_private_file_and_replaces_none(tmp_path):
    path = tmp_path / "new.key"
    made = keygen(path, "--json")
    text = path.read_text()
    assert json.loads(made.stdout)["fingerprint"] == find_key(str(path)).fingerprint
    assert path.stat().st_mode & 0o777 == 0o600
    assert text[15:31] not in made.stdout + made.stderr
    again = keygen(path)
    assert (again.returncode, path.read_text()) == (2, text)
    assert "exists" in again.stderr
    assert keygen("--check", saved(tmp_path)).stdout == f"fingerprint {KEY.fingerprint}\n"
    assert ClusterKey.generate().reveal() != ClusterKey.generate().reveal()


@pytest.mark.parametrize(
    "data", [codecs.BOM_UTF8 + f"\r\n# ours\r\n {STORED}\r\n\r\n".encode(), STORED.encode("utf-16")]
)
def test_a_key_file_may_come_from_any_editor(tmp_path, data):
    assert find_key(saved(tmp_path, data)).reveal() == STORED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (STORED[:-1], "damaged"),
        (STORED.replace("0a0b", "0a0c"), "damaged"),
        (STORED.replace("key-1", "key-2"), "format 2"),
        (f"{STORED}\n{STORED}", "one key"),
        (STORED[15:], "no cluster key|cannot read"),
        ("", "no cluster key|is empty"),
    ],
)
def test_a_bad_key_is_named_and_never_quoted(tmp_path, monkeypatch, text, cause):
    monkeypatch.setenv(KEY_VARIABLE, text)
    for path in (saved(tmp_path, text), None):
        with pytest.raises(InputError, match=cause) as raised:
            find_key(path)
        assert "00010203" not in str(raised.value)


def test_the_flag_wins_over_the_environment_which_holds_a_key_or_a_name(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    assert key_of(ContextParams(model="m")) is None
    for value in (OTHER.reveal(), saved(tmp_path, OTHER.reveal(), "other")):
        monkeypatch.setenv(KEY_VARIABLE, value)
        assert key_of(ContextParams(model="m")).reveal() == OTHER.reveal()
    assert key_of(ContextParams(model="m", cluster_key=saved(tmp_path))).reveal() == STORED


def test_what_is_no_private_plain_file(tmp_path, caplog):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, cause in [(pipe, "not a plain"), (tmp_path / "no", "No such"), (STORED, "in place")]:
        with pytest.raises(InputError, match=cause) as raised:
            find_key(str(path))
        assert "00010203" not in str(raised.value)
    os.chmod(path := saved(tmp_path), 0o644)
    find_key(path)
    assert "chmod 600" in caplog.text


def changes(reactor):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        yield from (event for event in reactor.poll(1) if isinstance(event, Changed))


@pytest.mark.parametrize(
    ("there", "here", "callers_words", "ports_words"),
    [
        (KEY, OTHER, "wrong cluster key", "wrong cluster key"),
        (
            KEY,
            None,
            "missing cluster key: .* needs one",
            "missing cluster key. The caller has none",
        ),
        (None, KEY, "missing cluster key: .* has none", "missing cluster key. The caller has one"),
    ],
)
@pytest.mark.parametrize("forwarded", [False, True])
def test_both_sides_name_a_wrong_or_missing_key(
    caplog, there, here, callers_words, ports_words, forwarded
):
    with contextlib.closing(Reactor(here)) as reactor:
        with echo_port(there, forwarded=forwarded) as (address, heard):
            with Call(address, here, 600) as call, pytest.raises(CallRefused, match=callers_words):
                call.ask("echo")
            eventually(lambda: ports_words in caplog.text, lambda: caplog.text)
            reactor.dial(address).send("echo")
            refused = next(event for event in changes(reactor) if event.state == "refused")
            assert refused.refusal.explain(str(address)) == str(call._failure)
        assert not heard
        assert caplog.text.count("refused a connection") < 3  # however often they tried
        with echo_port(here, address):  # the rank is started again, as it should have been
            assert any(event.state == "connected" for event in changes(reactor))


@pytest.mark.parametrize("claims_the_holders_key", [False, True])
def test_public_keys_alone_admit_nobody(caplog, claims_the_holders_key):
    caplog.set_level(logging.WARNING)
    public, secret = zmq.curve_keypair()
    with echo_port(KEY) as (address, heard), zmq.Context() as context:
        stranger = context.socket(zmq.DEALER)
        stranger.curve_serverkey, stranger.curve_secretkey = KEY._port_public, secret
        stranger.curve_publickey = KEY._caller_public if claims_the_holders_key else public
        failed = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        monitor = new_monitor(stranger, failed | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        stranger.connect(f"tcp://{address}")
        stranger.send(b"echo")
        event, *_ = read_monitor(monitor)
        stranger.monitor(None)
        context.destroy(0)
        assert event & failed
        eventually(lambda: "cluster key" in caplog.text, lambda: caplog.text)
    assert not heard
    assert KEY.is_holder(z85.decode(KEY._caller_public))


@contextlib.contextmanager
def server(handle):
    """A TCP server on loopback that gives each connection to `handle`."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=handle, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield Address(*listener.getsockname())
        listener.shutdown(socket.SHUT_RDWR)


def test_a_port_that_merely_hangs_up_is_not_blamed_on_the_key():
    def diagnose(address, key):
        with zmq.Context() as context:
            (dealer := Dealer(context, address, key)).close(linger=False)
            return dealer.diagnose()

    assert diagnose(free_address(), KEY) is False
    with echo_port(KEY) as (address, _):
        assert (diagnose(address, KEY), diagnose(address, OTHER)) == (False, Refusal.WRONG_KEY)
    with (
        server(socket.socket.close) as address,
        Call(address, KEY, 600) as call,
        pytest.raises(RingError, match="no rank listens"),
    ):
        call.ask("echo")


@pytest.mark.parametrize(
    ("key", "forwarded", "copies"), [(None, False, 2), (None, True, 0), (KEY, False, 0)]
)
def test_only_a_port_that_no_other_machine_reaches_is_in_clear(caplog, key, forwarded, copies):
    seen = []

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)  # a port may hang up before it has sent its greeting

    def tap(inward):
        with inward, socket.create_connection(address) as outward:
            threading.Thread(target=copy, args=(outward, inward), daemon=True).start()
            copy(inward, outward)

    words = {"words": "in confidence"}
    with echo_port(key, forwarded=forwarded) as (address, heard), server(tap) as front:
        with Call(front, key, 30) as call:
            assert call.ask("echo", words).meta == words
        assert b"".join(seen).count(b"in confidence") == copies
        with contextlib.closing(Reactor(key)) as reactor:
            line, events = reactor.dial(front), []
            for number in range(3):  # before the line knows how the port talks
                line.send("echo", {"number": number})
            eventually(lambda: events.extend(reactor.poll(0)) or len(events) >= 4, lambda: events)
    assert Changed(line, "connected") in events
    assert [one.message.meta["number"] for one in events if isinstance(one, Received)] == [0, 1, 2]
    assert (len(heard), caplog.text) == (4, "")


def test_messages_outlast_a_diagnosis_that_takes_longer_than_a_redial(monkeypatch):
    def slowly(self, diagnose=Dealer.diagnose):
        time.sleep(0.2)
        return diagnose(self)

    monkeypatch.setattr(Dealer, "diagnose", slowly)
    monkeypatch.setattr("pipeline.comm.reactor._RETRY_S", 0.02)
    with echo_port(forwarded=True) as (address, heard), contextlib.closing(Reactor()) as reactor:
        for _ in range(8):  # a handshake fails in one of two ways, and only one leads to a redial
            reactor.dial(address, one_way=True).send("echo")
        events = []
        eventually(lambda: events.extend(reactor.poll(0)) or len(heard) == 8, lambda: heard)


def test_a_caller_off_loopback_never_talks_in_clear(monkeypatch):
    monkeypatch.setattr("pipeline.comm.handshake.is_loopback", lambda host: False)
    with (
        echo_port() as (address, heard),
        Call(address, None, 600) as call,
        pytest.raises(CallRefused, match="does not encrypt"),
    ):
        call.ask("echo")
    assert not heard
    with (
        echo_port(KEY) as (address, _),
        Call(address, None, 600) as call,
        pytest.raises(CallRefused, match=r"missing cluster key: .* needs one"),
    ):
        call.ask("echo")


@pytest.mark.parametrize("key", [None, KEY])
def test_frames_of_any_length_arrive_whole(key):
    sizes = [0, FRAGMENT_BYTES - 1, FRAGMENT_BYTES, 0, FRAGMENT_BYTES + 1, 3 * FRAGMENT_BYTES]
    frames = [b"echo", *map(random.Random(0).randbytes, sizes)]
    with echo_port(key) as (address, _), Call(address, key, 30) as call:
        call.send_frames(frames)
        assert call.receive_frames() == frames


@pytest.mark.parametrize(("key", "forwarded"), [(None, False), (None, True), (KEY, False)])
def test_a_long_frame_in_the_handshake_closes_the_connection(key, forwarded):
    mechanism = b"CURVE" if key or forwarded else b"NULL"
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism).ljust(64, b"\0")
    with (
        echo_port(key, forwarded=forwarded) as (address, _),
        socket.create_connection(address, 8) as link,  # which is before the handshake's time-out
    ):
        link.sendall(greeting + b"\x06" + (2 * FRAGMENT_BYTES).to_bytes(8))
        assert len(link.makefile("rb").read()) < 200


def test_a_keyed_ring_turns_strangers_away_and_then_equals_one_rank(launch, tiny, alone, tmp_path):
    peers, trace = free_peers(2), tmp_path / "trace.json"
    worker = launch.rank(tiny, 1, peers, "--verbose", env={KEY_VARIABLE: STORED})
    other = saved(tmp_path, OTHER.reveal(), "other")
    launch.rank(tiny, 0, peers, *GREEDY, "--cluster-key", other).ends(1, "wrong cluster key")
    launch.rank(tiny, 0, peers, *GREEDY).ends(1, "missing cluster key")
    worker.await_log("wrong cluster key").await_log("missing cluster key")
    flags = (*GREEDY, "-n", 8, "--json", "--cluster-key", saved(tmp_path), "--verbose")
    head = launch.rank(tiny, 0, peers, *flags, "--trace", trace)
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=8)
    assert head.json()["logprobs"] == expected.logprobs
    assert STORED[15:31] not in head.out + head.err + worker.err + trace.read_text()


def test_local_workers_and_probes_use_the_key(launch, tiny, tmp_path):
    flags = ("--local", 2, "-t", 1, "--comm-datatype", "auto", "--cluster-key", saved(tmp_path))
    head = launch("-m", tiny, *GREEDY, "-n", 4, "--json", *flags)
    assert len(head.json()["ranks"]) == 2
    assert "refused" not in head.err
