"""What a head tells each worker of the ring: why it is left out, and how a standby goes on."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pipeline.cluster.protocol import (
    SUCCESSION_OPTIONS,
    Profile,
    Roster,
    Succession,
    Tag,
    rank_name,
)
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.errors import PipelineError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import model_hash
from pipeline.options import pick

from .membership import Member, Membership, PresetInfo

log = logging.getLogger(__name__)


class Published(NamedTuple):
    """The head's latest decisions."""

    checkpoint: Checkpoint
    left_out: Mapping[str, str]  # the reason, by address
    profile: Profile


class Rosters:
    """Sends each worker its roster whenever that changes. It belongs to the reactor thread."""

    def __init__(
        self, endpoint: Endpoint, run: int, membership: Membership, preset_info: PresetInfo
    ) -> None:
        self._endpoint, self._run, self._membership = endpoint, run, membership
        self._preset_info = preset_info
        self.published: Published | None = None  # from the first ring on
        self.standbys: list[Member] = []  # that could take over, in their order. For any thread
        self._is_hashing = False
        self._refused: set[int | None] = set()  # the instances of standbys with another model

    def tick(self) -> None:
        if not (published := self.published):
            return
        present = [one for one in self._membership.members.values() if one.present]
        free = [one for one in present if not one.busy]
        self.standbys = [one for one in free if self._can_succeed(one, published.checkpoint)]
        addresses = tuple(one.address for one in self.standbys)
        for member in free:
            reason = member.problem if not member.usable else published.left_out.get(member.address)
            reason = reason or ""
            others = [(one.address, one.name) for one in free] if member in self.standbys else []
            told = reason, addresses, others, bool(others) and published.profile
            if member.heartbeat and told != member.told:
                with suppress(PipelineError):  # there is no route, so it is about to be lost
                    roster = self._roster(member, reason, addresses, dict(others), published)
                    member.heartbeat.connection.send(Tag.ROSTER, roster)
                    member.told = told

    def _can_succeed(self, member: Member, checkpoint: Checkpoint) -> bool:
        if not member.standby or self._endpoint.params.on_failure == "fail":
            return False
        if not checkpoint.known_hash:
            if not self._is_hashing:
                self._is_hashing = True
                threading.Thread(target=_hash, args=[checkpoint], name="hash", daemon=True).start()
            return False
        is_same = member.standby.model_hash == checkpoint.known_hash
        if not is_same and member.instance not in self._refused:
            self._refused.add(member.instance)
            log.warning(
                "%s cannot stand by, since its model is not %s. Give both the same hub id, or "
                "both a path to the same weights, and the same --lora.",
                *(member.label, checkpoint.name),
            )
        return is_same

    def _roster(
        self,
        member: Member,
        reason: str,
        standbys: tuple[str, ...],
        names: dict[str, str],
        published: Published,
    ) -> Roster:
        endpoint, params = self._endpoint, self._endpoint.params
        head = endpoint.address_book.own_address(endpoint.address_book.dial(member.address))
        roster = Roster(self._run, rank_name(endpoint.name, head), params.peer_timeout, reason)
        roster.standbys = standbys
        if names:
            options: dict[str, Any] = pick(params.as_options(), SUCCESSION_OPTIONS)
            roster.succession = Succession(
                run=self._run,
                head=head,
                own=member.address,
                turn=standbys.index(member.address),
                names={head: endpoint.name} | names,
                absent=tuple(one for one in params.named_workers if one not in names),
                shares=dict(zip([head, *params.named_workers], params.split or (), strict=False)),
                alias=self._preset_info.alias,
                options=options,
                sampling=dict(self._preset_info.sampling),
                system=self._preset_info.system,
                profile=published.profile,
            )
        return roster


def _hash(checkpoint: Checkpoint) -> None:
    try:
        model_hash(checkpoint)
    except PipelineError as error:
        log.warning("no standby can take over, since the model cannot be hashed: %s", error)
