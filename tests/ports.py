"""A rank's port on loopback that echoes, on a thread of its own."""

import contextlib
import socket
import threading

from pipeline.address import Address
from pipeline.comm.links import Received, Switchboard


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return Address(*held.getsockname())


@contextlib.contextmanager
def echo_port(key=None, address=None, admits=lambda ip: True, forwarded=False):
    """Yields its address, and the list of the tags that it has heard."""
    address, heard, stop = address or free_address(), [], threading.Event()
    board = Switchboard(key)
    board.listen(address, admits, forwarded)

    def echo(caller, frames):
        heard.append("echo")
        board.reply_frames(caller, frames)

    def pong(caller, frames):
        heard.append("ping")
        board.reply(caller, "pong")

    def serve():
        while not stop.is_set():
            heard.extend(e.message.tag for e in board.poll(None) if isinstance(e, Received))
        board.close()

    board.divert("echo", echo)
    board.divert("ping", pong)
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield address, heard
    finally:
        board.call_soon(stop.set)
        thread.join()
