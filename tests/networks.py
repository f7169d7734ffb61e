"""Hosts that are network namespaces, on bridges in one more. No link leads out of them."""

import contextlib
import os
import subprocess
import sys
import tempfile

import pytest

_CAPTURE = """
import os, socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))  # every protocol
wire.bind((sys.argv[1], 0))
os.write(2, b"!")
while True:
    os.write(1, wire.recv(1 << 17))
"""


@contextlib.contextmanager
def only_ciphertext(host, device="eth0"):
    """Fails unless ranks talk over this device of a host made here, and none does so in clear."""
    with tempfile.TemporaryFile() as packets:
        command = [*host, sys.executable, "-c", _CAPTURE, device]
        with subprocess.Popen(command, stdout=packets, stderr=subprocess.PIPE) as capture:
            try:
                assert capture.stderr.read(1) == b"!"
                yield
            finally:
                capture.kill()
        packets.seek(0)
        seen = packets.read()
    assert b"\x07MESSAGE" in seen  # which starts each of CURVE's frames
    assert b"NULL\0\0\0\0" not in seen
    assert b"\xa7version" not in seen  # of a message's header


def _run(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True)


class Networks:
    def __init__(self):
        self._made, self._bridges = [], set()
        try:
            self._switch = self._namespace()
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', error)}")

    def _namespace(self):
        name = f"pipeline-{os.getpid()}-net{len(self._made)}"
        _run("ip", "netns", "add", name)
        self._made.append(name)
        return name

    def host(self, *addresses):
        """A prefix that runs a command there."""
        host = ("ip", "netns", "exec", self._namespace())
        _run("ip", "-n", host[-1], "link", "set", "lo", "up")
        for address in addresses:
            self.plug(host, address)
        return host

    def plug(self, host, address):
        """10.77.N.x goes on the device ethN, and on the bridge of all others like it."""
        number, switch = address.split(".")[2], ("ip", "-n", self._switch, "link")
        port, device = f"port{self._made.index(host[-1])}-{number}", f"eth{number}"
        if number not in self._bridges:
            self._bridges.add(number)
            _run(*switch, "add", f"bridge{number}", "up", "type", "bridge", "mcast_snooping", 0)
        _run(*switch, "add", port, "type", "veth", "peer", device, "netns", host[-1])
        _run(*switch, "set", port, "master", f"bridge{number}", "up")
        _run("ip", "-n", host[-1], "address", "add", f"{address}/24", "dev", device)
        _run("ip", "-n", host[-1], "link", "set", device, "up")

    def slow_down(self, host, device):
        shaper = ("tbf", "rate", "2mbit", "burst", "10k", "latency", "2s")
        try:
            _run("tc", "-n", host[-1], "qdisc", "add", "dev", device, "root", *shaper)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot shape a link here: {getattr(error, 'stderr', error)}")

    def drop_multicast(self, host):
        """As some Wi-Fi does. The host's first device gets none."""
        port = f"port{self._made.index(host[-1])}-0"
        _run("bridge", "-n", self._switch, "link", "set", "dev", port, "mcast_flood", "off")

    def processes(self, host):
        listed = subprocess.check_output(["ip", "netns", "pids", host[-1]])
        return set(map(int, listed.split()))

    def close(self):
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", name], check=False, capture_output=True)


@contextlib.contextmanager
def networks():
    with contextlib.closing(Networks()) as made:
        yield made
