"""The head's side of having workers load their layers before they are in the ring."""

from collections.abc import Mapping
from concurrent.futures import Future

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import Accepted, Attach, Failed, Load, Refused, Tag
from pipeline.comm.reactor import Event, Received
from pipeline.comm.wire import Message
from pipeline.errors import WireError

from .membership import Member


class Preload:
    """An epoch that is attached to some workers and never linked, while another one serves.

    It belongs to the reactor thread. Other threads may use the futures and `failure`.
    """

    def __init__(self, attaches: Mapping[Member, Attach]) -> None:
        self._connections = {
            member: member.heartbeat.connection for member in attaches if member.heartbeat
        }
        # Both by address. `accepted` gives whether a worker insists on its own copy of the model.
        self.accepted = {member.address: Future[bool]() for member in attaches}
        self.ready = {member.address: Future[None]() for member in attaches}
        self.failure: RingFailure | None = None
        for member, connection in self._connections.items():
            connection.send(Tag.PIPELINE_ATTACH, attaches[member])

    def load(self, member: Member, model_hash: str) -> None:
        if connection := self._connections.get(member):
            connection.send(Tag.LOAD, Load(model_hash, try_out=True))

    def end(self) -> None:
        """Stop any load that is under way. Layers that are loaded stay."""
        connections, self._connections = self._connections, {}
        for connection in connections.values():
            connection.send(Tag.REST)

    def hear(self, member: Member, event: Event) -> None:
        """Take an event from a member's control connection."""
        if isinstance(event, Received) and event.source is self._connections.get(member):
            try:
                problem = self._hear(member, event.message)
            except WireError as error:
                problem = f"{member.name} sent a malformed message: {error}"
            if problem and not self.failure:
                self.failure = RingFailure(problem, Fault.WORK, member.address)

    def _hear(self, member: Member, message: Message) -> str:
        """Returns what has gone wrong, if anything has."""
        accepted, ready = self.accepted[member.address], self.ready[member.address]
        if message.tag == Tag.REFUSED:
            return f"{member.name} refuses: {message.read(Refused).reason}"
        if not accepted.done():  # all else is left over from an earlier epoch
            if message.tag == Tag.ACCEPTED:
                accepted.set_result(message.read(Accepted).strict)
        elif message.tag == Tag.FAILED:
            return message.read(Failed).reason
        elif message.tag == Tag.READY and not ready.done():
            ready.set_result(None)
        return ""
