"""A relay in front of every rank's port, which can be cut, and reads what passes in clear.

It runs on one event loop. So while a watcher blocks, nothing moves between any two ranks, and a
fault lands at the message that was meant, however slow the machine.
"""

import asyncio
from contextlib import suppress
from functools import partial

import psutil

from pipeline.address import parse_address
from tests.faults.tap import summary

_GREETING = 64  # bytes, in ZMTP 3, after which come frames: flags, a length, and a body
_MORE, _LONG, _COMMAND = 1, 2, 4


class Network:
    """`watch(rank, summary)` sees each message to a rank's port, and may return `(share, act)`.

    Then that share of the message is delivered, `act` is called, and the rest follows if it can.
    Where links are encrypted, `watch` is None.
    """

    def __init__(self, public, private, pids, watch):
        self._public, self._private, self._pids, self._watch = public, private, pids, watch
        self._count = len(public) // 2  # ranks. The other addresses are their exchange ports
        self._servers, self._writers = {}, set()
        self._cuts, self._healed = set(), asyncio.Event()

    async def open(self, rank):
        async def relay(place, reader, writer):
            with suppress(asyncio.CancelledError):
                await self._relay(place, reader, writer)

        for place in rank, self._count + rank:
            address = parse_address(self._public[place])
            self._servers[place] = await asyncio.start_server(partial(relay, place), *address)

    def shut(self, rank):
        """As a dead process's ports, its relays refuse connections."""
        for place in rank, self._count + rank:
            if server := self._servers.pop(place, None):
                server.close()

    def cut(self, one, other):
        """Nothing passes either way, not even the end of a connection, until `heal`."""
        self._cuts.add(frozenset((one, other)))
        self._healed.clear()

    def heal(self):
        """What was held up then arrives late, as it would over TCP."""
        self._cuts.clear()
        self._healed.set()

    def close(self):
        for rank in list(self._servers):
            self.shut(rank)
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, place, reader, writer):
        rank = place % self._count
        caller, port = [], writer.get_extra_info("peername")[1]

        async def passable():
            while self._cuts:
                caller[:] = caller or [self._owner(port, place)]
                if frozenset((rank, *caller)) not in self._cuts:
                    return
                await self._healed.wait()

        async def pump(parts, sink):
            with suppress(OSError, asyncio.IncompleteReadError):
                async for data in parts:
                    await passable()
                    sink.write(data)
                    await sink.drain()
            await passable()
            sink.close()

        self._writers.add(writer)
        await passable()
        try:
            answers, port_writer = await asyncio.open_connection(
                *parse_address(self._private[place])
            )
        except OSError:
            return writer.close()
        self._writers.add(port_writer)
        inward = (
            self._messages(rank, reader, port_writer)
            if self._watch and place == rank
            else _chunks(reader)
        )
        await asyncio.gather(pump(inward, port_writer), pump(_chunks(answers), writer))
        return None

    async def _messages(self, rank, reader, sink):
        left = _GREETING
        while left and (data := await reader.read(left)):
            left -= len(data)
            yield data
        while True:
            raw, frames, flags = bytearray(), [], _MORE
            while flags & _MORE:
                flags = (await reader.readexactly(1))[0]
                length = await reader.readexactly(8 if flags & _LONG else 1)
                frames.append(await reader.readexactly(int.from_bytes(length)))
                raw += bytes([flags]) + length + frames[-1]
            if not flags & _COMMAND and (stop := self._watch(rank, summary(frames))):
                share, act = stop
                first = int(share * len(raw))
                sink.write(raw[:first])
                act()
                del raw[:first]
            yield raw

    def _owner(self, port, place):
        """The rank that dialled from this port."""
        target = parse_address(self._public[place]).port
        for caller, pid in self._pids.items():
            with suppress(psutil.Error):
                for one in psutil.Process(pid).net_connections("tcp4"):
                    if one.raddr and (one.laddr.port, one.raddr.port) == (port, target):
                        return caller
        return None


async def _chunks(reader):
    while data := await reader.read(1 << 16):
        yield data
