"""A rank's port on loopback that echoes, on a thread of its own."""

import contextlib
import threading

from pipeline.address import Address
from pipeline.comm.reactor import Reactor, Received
from tests.processes import reserve_port


def free_address():
    return Address("127.0.0.1", reserve_port())


@contextlib.contextmanager
def echo_port(key=None, address=None, admits=lambda ip: True, forwarded=False):
    """Yields its address, and the list of the tags that it has heard."""
    address, heard, stop = address or free_address(), [], threading.Event()
    reactor = Reactor(key)
    reactor.listen(address, admits, forwarded)

    def echo(caller, frames):
        heard.append("echo")
        reactor.reply_frames(caller, frames)

    def pong(caller, frames):
        heard.append("ping")
        reactor.reply(caller, "pong")

    def serve():
        while not stop.is_set():
            heard.extend(e.message.tag for e in reactor.poll(None) if isinstance(e, Received))
        reactor.close()

    reactor.divert("echo", echo)
    reactor.divert("ping", pong)
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield address, heard
    finally:
        reactor.call_soon(stop.set)
        thread.join()
