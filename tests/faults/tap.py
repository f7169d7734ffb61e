"""Shows a trial the messages that no relay can read: encrypted ones, and those of a --local ring.

A tapped rank reports each message that its port has read, and handles it only once the trial has
answered. So a fault lands at the message that was meant here too.
"""

import asyncio
import json
import socket
import threading
from contextlib import suppress

import msgpack
import zmq

from pipeline.cluster.protocol import Tag
from pipeline.comm import reactor
from pipeline.model.shard import ModelShard


def summary(frames):
    """A message's tag, and for a batch the position at which it ends and whether it has drafts."""
    tag = frames[0].decode()
    if tag != Tag.BATCH:
        return tag, 0, False
    batch = msgpack.unpackb(frames[1])["meta"]
    end = max((start + tokens for _, start, tokens, _ in batch["spans"]), default=0)
    return tag, end, batch.get("drafted", 0) > 0


def install(path, rank):
    """In the rank's process."""
    link, lock, take_frames = socket.socket(socket.AF_UNIX), threading.Lock(), reactor.take_frames
    link.connect(path)

    def report(seen):
        with lock:
            link.sendall(json.dumps([rank, seen]).encode() + b"\n")
            link.recv(1)

    def tapped(source):
        frames = take_frames(source)
        if source.type == zmq.ROUTER and frames[1].decode() not in (Tag.PING, Tag.PONG):
            report(summary(frames[1:]))
        return frames

    def follow(shard, batch, x):
        """A batch that comes from a group's leader passes no port."""
        if (share := shard._last_loader.share) and share.member:
            end = max((span.start + span.tokens for span in batch.spans), default=0)
            report([Tag.BATCH, end, batch.drafted > 0])
        return forward(shard, batch, x)

    forward, ModelShard.forward, reactor.take_frames = ModelShard.forward, follow, tapped


async def listen(path, watch):
    """In the trial's. `watch` is as for a Network, but all of a message has arrived by then."""

    async def follow(reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            async for line in reader:
                if stop := watch(*json.loads(line)):
                    stop[1]()
                writer.write(b"!")
        writer.transport.abort()

    return await asyncio.start_unix_server(follow, path)
