"""Every message between ranks: its tag, and the type of its `meta`.

docs/protocol.md gives their order. A tag with no type beside it has no fields. A message is sent
as `send(Tag.LOAD, Load(...))`, and read as `message.read(Load)`, which checks every bound here.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, TypeAlias, TypedDict

from msgspec import NODEFAULT, Meta, Raw, defstruct

from pipeline.address import parse_address
from pipeline.batch import Batch
from pipeline.comm.codecs.datatypes import AUTO, BUILT_IN, EXACT
from pipeline.comm.schema import Amount, Body, Count, Name, Positive, Text
from pipeline.errors import WireError
from pipeline.kernels.block_types import WEIGHT_TYPES
from pipeline.params import MAX_DEPTH, CommParams, ContextParams
from pipeline.params.ring import MAX_RANKS
from pipeline.placement import MAX_GROUP, Assignment
from pipeline.trace.recorder import Kind

from .failures import Fault

MAX_BYTES_IN_FLIGHT = 64 << 20  # of float32 activations; one batch may be larger
# Options that the head sets for the whole ring. A worker's own value has to agree.
SHARED_OPTIONS = ("quant", "cache_type", "context", "layer_split")
# Options that a worker takes from the head unless it was given its own. Its link to the next rank
# goes by a LinkCodec, so the compression here is for its expert peers.
INHERITED_OPTIONS = ("comm_compress", "peer_timeout", "on_failure")
# Options that a standby goes on with when it becomes the head.
SUCCESSION_OPTIONS = (
    *("quant", "cache_type", "context", "optimize", "use_all", "tensor_parallel", "discover"),
    *("peer_timeout", "parallel", "chunk_size", "prefix_cache", *CommParams.options()),
    *("vision", "image_tokens"),
)

Addresses = Annotated[tuple[Name, ...], Meta(max_length=MAX_RANKS)]
Port = Annotated[int, Meta(ge=0, lt=1 << 16)]
DIGEST = re.compile(r"\A[0-9a-f]{64}\Z")
Digest = Annotated[str, Meta(pattern=DIGEST.pattern)]


def rank_name(name: str, address: str) -> str:
    """A machine in a message. Its number in the ring would change with each recovery."""
    return f"{name} ({address})" if address else name


# The ring.


class Tag(StrEnum):
    """The messages that form a ring, run it and end it."""

    # Anyone to any rank, and the answers.
    HELLO = "hello"  # Hello
    IDENTITY = "identity"  # Identity
    PING = "ping"  # Hello
    PROBE = "probe"
    PONG = "pong"
    REFUSED = "refused"  # Refused
    NOT_IMPLEMENTED = "NOT_IMPLEMENTED"  # UnknownTag
    # The head to a worker, and the answers.
    PIPELINE_ATTACH = "\x46"  # Attach
    ACCEPTED = "accepted"  # Accepted
    LINK = "link"  # Link
    LINKED = "linked"
    LOAD = "load"  # Load
    LOADING = "loading"  # Loading
    READY = "ready"  # Ready
    REPORT = "report"  # this and the next nine are in RPCS
    CHECK = "check"
    TIME = "time"
    SWITCH = "switch"
    DUMP = "dump"
    RESTORE = "restore"
    CALIBRATION = "calibration"
    FORWARD = "forward"
    STATISTICS = "statistics"
    RETIME = "retime"
    SKIP = "skip"  # Skip
    TRACE = "trace"  # TraceRequest, answered by TraceSlices
    FAILED = "failed"  # Failed
    REST = "rest"
    DETACH = "detach"  # Detach
    ROSTER = "roster"  # Roster
    # A standby to the other workers, and the answer.
    DEPOSE = "depose"  # Depose
    DEPOSED = "deposed"  # Deposed
    # A rank to the next.
    OPEN = "open"  # Open
    BATCH = "\x47"  # BatchHeader


class Hello(Body):
    """Who is calling."""

    run: int | None = None  # a random number that names a head; other callers have none


class StandbyOffer(Body):
    """What a worker with --standby could serve."""

    model_hash: Digest
    port: Port  # of its HTTP server, or 0 if no other machine can reach that
    page_pass: Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]  # lets the head's page call it


class Identity(Body):
    """Which process answers at an address."""

    rank: Count
    process: Text
    instance: int  # random for each process
    host: Text
    system: Text  # differs for each running system
    busy: Text  # why the caller's run cannot have this rank now, or empty
    name: Text = ""  # its --name, or its host's
    announces: bool = False  # by multicast, as --join does
    standby: StandbyOffer | None = None
    successor: Text = ""  # who has replaced the caller as the head, if anyone has


class Refused(Body):
    """Why a rank will not do what it was asked."""

    reason: Text


class UnknownTag(Body):
    tag: Text


class RankInfo(Body):
    """A rank's place in one epoch."""

    epoch: int
    rank: Count
    ring: Addresses  # of every rank
    assignment: Assignment
    model: Text  # the head's name for it; a worker may not have the model yet
    layers: Annotated[int, Meta(gt=0, le=1 << 16)]
    hidden: Annotated[int, Meta(gt=0, le=1 << 20)]
    followers: Annotated[tuple[Count, ...], Meta(max_length=MAX_RANKS)] = ()  # in their groups
    names: Addresses = ()  # of every rank's machine

    @property
    def ranks(self) -> int:
        return len(self.ring)

    @property
    def leaders(self) -> list[int]:
        """The ranks that batches go round."""
        return [rank for rank in range(self.ranks) if not rank or rank not in self.followers]

    @property
    def stage(self) -> int:
        """The number of this rank's group, where a lone rank counts as one."""
        return bisect_right(self.leaders, self.rank) - 1

    @property
    def group(self) -> range:
        return range(*[*self.leaders, self.ranks][self.stage : self.stage + 2])

    @property
    def has_links(self) -> bool:
        """Whether this rank takes batches from one stage, and sends them to the next."""
        return self.rank not in self.followers and len(self.leaders) > 1

    @property
    def next_rank(self) -> int:
        return self.group.stop % self.ranks

    @property
    def previous_rank(self) -> int:
        return self.leaders[self.stage - 1]

    def name(self, rank: int) -> str:
        return rank_name(self._machine(rank), self.ring[rank])

    def link(self, sender: int, receiver: int) -> str:
        return f"link {self._machine(sender)} -> {self._machine(receiver)}"

    def _machine(self, rank: int) -> str:
        return self.names[rank] if rank < len(self.names) else f"rank {rank}"


class LinkCodec(Body):
    """How one rank codes the activations that it sends to the next. It is replaced, not changed."""

    datatype: Name  # as the user asked for it: `auto`, or one datatype with every option
    prefill: Name  # what a prompt's rows travel as
    decode: Name  # what a generated token's row travels as; the same unless `auto` chose them
    sparse_percentage: Annotated[float, Meta(ge=1, le=100)]
    compress: Annotated[str, Meta(pattern=r"\A(none|lz4)\Z")]
    stateful: bool = False  # it is a plugin that keeps state for each sequence
    own: bool = False  # a worker's own --comm-datatype named it, rather than the head's
    reason: Text = ""  # why `auto` chose as it did
    exchange: Name = EXACT  # what the rank's group gathers as, if it leads one

    @property
    def is_auto(self) -> bool:
        return self.datatype == AUTO

    @property
    def is_plugin(self) -> bool:
        return self.prefill.partition(":")[0] not in BUILT_IN


class Attach(Body):
    """Gives a worker its place and its layers in a new epoch."""

    run: int
    process: Text  # the head's
    info: RankInfo
    peers: Addresses  # the head's --peers
    place: Count  # this worker's index in `peers`
    options: dict[str, Any]  # the SHARED_OPTIONS and INHERITED_OPTIONS, which params check
    codec: LinkCodec
    switched: bool  # the codecs were set after the start, which overrides a worker's own flags
    manifest: dict[str, Any]  # of the model's config alone
    any_model: bool  # the head has presets, so a worker's own -m does not bind it
    receives: Name | None = None  # as in Link, for an epoch that will never be linked
    replaces: int | None = None  # the run of the head that this one has taken over from

    def __post_init__(self) -> None:
        super().__post_init__()
        info, (windows, *amounts, share, cut) = self.info, self.info.assignment
        if not 0 < info.rank < info.ranks:
            raise WireError("the ring has no such rank")
        info.ring = tuple(str(parse_address(address)) for address in info.ring)
        edges = [edge for window in windows for edge in (window.start, window.stop)]
        if not edges or any(low >= high for low, high in pairwise([*edges, info.layers + 1])):
            raise WireError(f"the windows do not rise through the model's {info.layers} layers")
        if any(amount is not None and amount < 0 for amount in amounts):
            raise WireError("a budget or a count of the assignment is below zero")
        if cut is not None and (cut <= 0 or share or windows[-1].stop != info.layers):
            raise WireError("only a lone last rank has a part of the output matrix")
        group, (member, weights) = info.group, share or (0, (1,))
        fits = (member, len(weights)) == (info.rank - group.start, len(group)) and min(weights) > 0
        if not fits or len(group) > MAX_GROUP or (share and (len(group) < 2 or len(windows) > 1)):
            raise WireError("the assignment's share does not fit the rank's group")


class Accepted(Body):
    """A worker's answer to Attach."""

    codec: LinkCodec  # the head's, unless the worker's own flags differ
    strict: bool  # the worker insists on its own copy of the model
    exchange_port: Port = 0  # for a follower; 0 for the one that goes with its address


class Link(Body):
    """Tells a worker to dial the next stage, and the later members of its group."""

    receives: Name  # the datatype of the rank before, which the worker must be able to decode
    ports: Annotated[tuple[Port, ...], Meta(max_length=MAX_GROUP)] = ()  # as each has accepted
    secret: bytes = b""  # the group's own, for this epoch


class Open(Body):
    """The first message on a connection that will carry batches."""

    epoch: int


class Load(Body):
    """Tells a worker to load its layers."""

    model_hash: Name
    try_out: bool = False  # also run a few tokens through the layers


class Loading(Body):
    layers: Count  # that a worker has loaded so far


class Ready(Body):
    """A worker has loaded its layers."""

    chunk_tokens: Annotated[int, Meta(gt=0)]  # the most prompt tokens that it wants in a batch
    device: Text = ""
    weight_bytes: Count = 0


# The epoch, and then the fields of a Batch, which have their bounds there. A decode step has most
# of them at their defaults, and those are left out.
_BATCH_FIELDS = [
    (name, kind, Batch._field_defaults.get(name, NODEFAULT))
    for name, kind in Batch.__annotations__.items()
]
BatchHeader: Any = defstruct("BatchHeader", [("epoch", int), *_BATCH_FIELDS], omit_defaults=True)


class Skip(Body):
    batches: Annotated[list[Count], Meta(max_length=MAX_DEPTH)]  # ids of useless runs of drafts


class Failed(Body):
    """A worker cannot go on with the epoch."""

    reason: Text
    fault: Fault
    bad_input: bool
    beyond: Count | None = None  # for a link, the rank at its other end if that is not the next


class Detach(Body):
    """The head's run is over."""

    run: int
    error: Text  # empty if the run ended well
    unload: bool = False  # the worker is to free its layers


MAX_SLICES = 2048
MAX_SLICE_DATATYPE = 200  # characters; with the above, under half of a header's limit
_SliceDatatype = Annotated[str, Meta(max_length=MAX_SLICE_DATATYPE)]
_Slice = tuple[Kind, int, int, Count, Count, bool, Count, _SliceDatatype]  # as a recorder's Slice


class TraceRequest(Body):
    last: bool  # answer only after the batches in hand


class TraceSlices(Body):
    """A worker's clock, and the oldest slices of its trace that it has not sent yet."""

    clock: int
    slices: Annotated[list[_Slice], Meta(max_length=MAX_SLICES)]
    more: bool
    dropped: Count

    def __post_init__(self) -> None:
        if any(end < start for _, start, end, *_ in self.slices):
            raise WireError("one of a trace's slices ends before it starts")


# The head's calls to a loaded rank.


class PeerState(TypedDict):
    """Whether a rank can use one of its expert peers."""

    address: Name
    reachable: bool
    connected: bool


class PeerReport(PeerState):
    """What one expert peer has done for a rank."""

    layers: list[Count]
    round_trips: Count
    activation_bytes_sent: Count


_Statistics = dict[Name, bool | int | Amount]


@dataclass(frozen=True, kw_only=True)
class RankReport:
    """What a rank holds and has done: an entry of `Ring.ranks()`, and of `ranks` in --json."""

    rank: Count
    layers: list[list[Count]]  # half-open ranges
    group: Count = 0  # its stage of the ring, which the members of a group share
    exchanges: Count = 0  # gathers with its group
    exchange_bytes_sent: Count = 0
    exchange_wait_s: Amount = 0.0  # for the other members, within those gathers
    backend: Name
    isa: Name
    processor: Name = ""
    threads: Count = 0
    activation_bytes_sent: Count = 0  # payloads as sent, without headers
    peak_rss_bytes: Count
    idle_rss_bytes: Count  # before it loaded any weights
    weight_bytes: Count  # the stored size of its matrices
    peak_cache_bytes: Count
    activation_values_sent: Count = 0
    encode_s: Amount = 0.0  # in all, for what it sent
    decode_s: Amount = 0.0  # in all, for what it received
    datatype: Name = ""  # its link's entry in --comm-datatype; a ring of one has no link
    prefill_datatype: Name = ""  # what that comes to
    decode_datatype: Name = ""
    datatype_reason: Name = ""  # if auto chose them
    weight_bytes_received: Count = 0  # from heads, since the process started
    skipped_tokens: Count = 0  # drafts that it knew to be useless before their turn came
    experts: dict[Name, bool | int | float] = field(default_factory=dict)  # if they are streamed
    streaming: _Statistics = field(default_factory=dict)  # if its layers are
    expert_peers: list[PeerReport] = field(default_factory=list)


class Check(Body):
    """Asks a rank to make the datatypes of its two links ready."""

    sends: Name
    receives: Name


class Outcome(Body, omit_defaults=True):
    """A rank's answer to a Check, a Dump, a Restore or a Forward."""

    problem: Text = ""  # why the rank could not do it, which is no failure of the ring
    size: Count = 0  # of the whole dump
    data: bytes = b""  # the piece of it that was asked for


class StageTimes(Body):
    """A rank's seconds for a token, and the speed of its link to the next rank."""

    prefill_s: Positive
    decode_s: Positive
    bytes_per_s: Positive
    delay_s: Positive


class Dump(Body):
    """Asks for a piece of one layer's state of a sequence."""

    sequence: Count
    layer: Count
    offset: Count


class Restore(Body):
    """The next piece of one layer's state of a sequence."""

    sequence: Count
    layer: Count
    size: Count  # of the whole dump
    data: bytes


class Calibration(Body):
    """The next piece of a codec's calibration file. The answer's `size` is how much is there."""

    file: Name  # NAME@DIGEST, as a datatype has it
    size: Count
    offset: Count
    data: bytes


FORWARD_BITS = 4  # a Forward's rows go as this rot type, there and back


class Forward(Body):
    """Asks a rank to run one lap's layers on a token for each of some scratch sequences."""

    lap: Count
    position: Count
    ids: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=64)]  # by sequence
    rows: bytes
    is_last: bool  # the sequences are freed afterwards


class StatisticsPiece(Body):
    """The next piece of what `shaped` knows of a cut at which the rank sends or receives."""

    cut: Count  # the first layer after it
    size: Count  # of the whole
    data: bytes


class LinkTimes(Body):
    """A link's speed. As a question, it is the speed that the head knows."""

    bytes_per_s: Positive
    delay_s: Positive


# Each call's question and answer. A rank answers in order, under the question's tag.
RPCS: dict[str, tuple[type[Body], type[Any]]] = {
    Tag.REPORT: (Body, RankReport),
    Tag.CHECK: (Check, Outcome),
    Tag.TIME: (Body, StageTimes),
    Tag.SWITCH: (LinkCodec, Body),
    Tag.DUMP: (Dump, Outcome),
    Tag.RESTORE: (Restore, Outcome),
    Tag.CALIBRATION: (Calibration, Outcome),
    Tag.FORWARD: (Forward, Outcome),
    Tag.STATISTICS: (StatisticsPiece, Body),
    Tag.RETIME: (LinkTimes, LinkTimes),
}


# A leader's commands to the rest of its group. They go over the group's own connections.


class RunLayers(Body, tag=1):
    """The batch is about to go through the group's layers."""

    batch: Batch
    rows: bytes  # float32
    datatype: Name  # of what is gathered
    sparse_percentage: Annotated[float, Meta(ge=1, le=100)]


class RunOutput(Body, tag=2):
    """The leader is about to gather the logits of these rows."""

    rows: bytes


class DumpState(Body, tag=3):
    """Answered by the values of the member's own dump."""

    sequence: Count
    layer: Count


class LoadState(Body, tag=4):
    sequence: Count
    layer: Count
    extent: tuple[Count, Count, Count]
    data: bytes


Command: TypeAlias = RunLayers | RunOutput | DumpState | LoadState


# Control messages.


class ControlTag(StrEnum):
    """What any admitted caller may ask of a rank. Each is answered under its own tag."""

    ENGINE_INFO = "\x41"  # InfoRequest, answered by EngineInfo
    SET_EXPERT_MODE = "\x44"  # ModeRequest, answered by ModeSet
    METRICS = "vitals"  # MetricsRequest, answered by RankMetrics
    STATUS = "status"  # answered by ProcessStatus
    CACHE = "cache"  # CacheRequest, answered by CachedModels


class InfoRequest(Body):
    quick: bool = False  # do not wait for the model's hash


class EngineInfo(Body):
    """What a rank is, as `pipeline-ctl info` shows it."""

    engine: str
    version: str
    preset_aliases: list[str]
    role: str
    mode: str
    split_mode: str
    capabilities: list[str]
    peer_addr: str
    peer_reachable: bool
    peer_connected: bool
    layer_split: str
    combined_capable: bool
    combined_head_attached: bool
    pipeline_capable: bool
    model_alias: str
    model_hash: str
    model_path: str
    expert_peers: list[PeerState]


class ModeRequest(Body):
    mode: Any = None  # whatever is not a mode gets the error `bad_mode`


class ModeSet(Body, omit_defaults=True):
    """A head's answer to a ModeRequest."""

    success: bool
    mode: Name  # the one that really applies
    error: Name = ""
    reason: Text = ""


class MachineStatus(Body):
    """One machine of a ring."""

    name: Text
    address: Text
    state: Text
    reason: Text = ""
    layers: Sequence[tuple[Count, Count]] = ()  # half-open ranges
    device: Text = ""
    weight_bytes: Count = 0


class ProcessStatus(Body):
    """What a process is doing, as `pipeline-ctl status` shows it."""

    role: Text  # head, worker or standby
    state: Text
    reason: Text = ""
    model: Text = ""
    machines: Annotated[
        Sequence[MachineStatus], Meta(max_length=2 * MAX_RANKS)
    ] = ()  # its own first
    head: Text = ""  # the address of a worker's head
    url: Text = ""


class CacheRequest(Body):
    remove: Annotated[tuple[Name, ...], Meta(max_length=256)] = ()  # names of models


class CachedModels(Body):
    """The weights that heads have sent to a worker, once those to remove have gone."""

    models: list[tuple[Name, Count, Amount]]  # a name, its bytes, and when it was last used
    freed_bytes: Count = 0
    spared_bytes: Count = 0  # since they are in use


class MetricsRequest(Body):
    time_link: bool = False  # start to time the link to the next rank


class RankMetrics(Body, kw_only=True):
    """How a rank is doing, for the dashboard. A figure that has not been measured is 0."""

    clock_s: Amount
    waited_s: Amount
    rss_bytes: Count
    cache_bytes: Count = 0  # when it was last counted, between two batches
    is_counted: bool = False
    once: bool  # it exits with its head
    expert_peers: Sequence[PeerState] = ()
    took_s: Amount = 0.0  # to read all this
    # The link to the next rank.
    next: Text = ""  # its address, or "head"
    prefill_datatype: Text = ""
    decode_datatype: Text = ""
    sent_bytes: Count = 0  # in this epoch
    round_trip_s: Amount = 0.0
    bytes_per_s: Amount = 0.0


# Experts on a peer.

MAX_SUBTREES = 8  # in one job


class ExpertTag(StrEnum):
    """A rank's messages to its expert peer. Each is answered under its own tag, or refused."""

    ATTACH = "experts_attach"  # ExpertsAttach, answered by ExpertsLease
    HOLD = "experts_hold"  # ExpertsLease, answered by ExpertsState
    EXCHANGE = "experts_exchange"  # ExpertsExchange, answered by ExchangePort
    RUN = "experts_run"  # ExpertsJob with the tensor `h`, answered by ExpertsDone with `sums`
    DETACH = "experts_detach"  # ExpertsLease


class ExpertsAttach(Body):
    """Asks a peer to load some experts, and to hold them for as long as the rank renews a lease."""

    model_hash: Name
    quant: Name | None
    experts: Annotated[list[tuple[Count, range]], Meta(min_length=1, max_length=4096)]  # by layer
    comm: CommParams  # how the answers are to be coded
    timeout: Annotated[float, Meta(gt=0, le=1e6)]  # seconds of silence that end the lease

    def __post_init__(self) -> None:
        if self.quant not in (None, "q8_0", "q4_0"):
            raise WireError(f"--quant {self.quant!r:.20} is not known here")


class ExpertsLease(Body):
    lease: int


class ExpertsState(Body):
    ready: bool
    backend: Text = ""  # the rest once it is ready
    isa: Text = ""
    exchanges: bool = False  # its experts are in the memory of the native ops


class ExpertsExchange(ExpertsLease):
    secret: bytes


class ExpertsJob(ExpertsLease):
    """The routes of some tokens in one layer. They are not tensors, so no codec touches them."""

    layer: Count
    subtrees: Annotated[tuple[range, ...], Meta(min_length=1, max_length=MAX_SUBTREES)]
    ids: bytes  # [rows, used] int32
    weights: bytes  # [rows, used] float32


class ExpertsDone(Body):
    compute_s: Amount


# Weights.

PIECE_BYTES = 16 << 20
SMALL_PIECE_BYTES = 1 << 20
PIECES_IN_FLIGHT = 2  # one travels while the other is written
_Size = Annotated[int, Meta(gt=0, le=1 << 44)]
_Shape = Annotated[tuple[_Size, ...], Meta(max_length=8)]
StoredPiece = tuple[Name, Name, _Shape, _Size]  # a stored tensor's name, type, shape and bytes
_Entry = tuple[Digest, Annotated[list[StoredPiece], Meta(min_length=1, max_length=1 << 16)]]
_Names = Annotated[tuple[Name, ...], Meta(max_length=1 << 20)]


def piece_bytes(params: ContextParams) -> int:
    """A transfer holds about three pieces on each side, which a tight cap has no room for."""
    return SMALL_PIECE_BYTES if params.max_memory else PIECE_BYTES


class WeightsTag(StrEnum):
    """A transfer of weights. The side with the model pushes, and is never asked for a file."""

    OFFER = "weights.offer"  # Offer
    OWN = "weights.own"  # OwnCopy
    LACKING = "weights.lacking"  # Lacking
    LISTING = "weights.listing"  # ListingHeader, then a frame that holds a TensorList
    WANTED = "weights.wanted"  # Wanted
    PIECE = "weights.piece"  # PieceHeader, then a frame of plain bytes
    STORED = "weights.stored"
    SENT = "weights.sent"
    WORKING = "weights.working"
    DECLINED = "weights.declined"  # Declined


class Offer(Body):
    """The tensors that a worker needs."""

    model_hash: Digest
    manifest: dict[str, Any]  # which model/manifest.py checks
    names: _Names  # those of the manifest, and optional ones that a copy must lack too
    strict: bool  # a copy that differs is declined, not replaced
    adapters: Digest | None = None  # of the model's adapters; all else here is of its base


class OwnCopy(Body):
    """A worker's own model has the offered tensors."""

    unverified: dict[Name, dict[Name, Name]]  # its manifest entries, where the offer had no digest
    has_adapters: bool = False  # the offered ones, so that they need not be sent


class Lacking(Body):
    """A worker needs the offered tensors."""

    reason: Text  # why its own copy is not used, if it has one
    piece: Count  # the most bytes that it takes in a piece


class ListingHeader(Body):
    model_hash: Digest
    adapters: Digest | None = None  # then the listing has only their tensors, for that base


class StoredScheme(Body):
    """As Scheme in model/files/scheme.py."""

    method: Annotated[str, Meta(max_length=32)]
    widths: Annotated[tuple[_Size, ...], Meta(max_length=2)]
    block: tuple[_Size, _Size] | None
    sides: Annotated[dict[Name, _Names], Meta(max_length=1 << 20)]


class TensorList(Body):
    """All that a rank with no model file needs to read tensors out of its cache."""

    name: Text
    reader: Name
    config: Raw  # as model/config/plain.py writes it
    tensors: _Names  # all that the model has
    recipes: Annotated[dict[Name, tuple[Name, _Names]], Meta(max_length=1 << 16)]  # way, sources
    entries: Annotated[list[_Entry], Meta(max_length=1 << 16)]
    scheme: StoredScheme | None = None


class Wanted(Body):
    entries: dict[Digest, Count]  # what it lacks, each with the offset to go on from


class PieceHeader(Body):
    segments: list[tuple[Digest, Count, _Size]]  # an entry, an offset in it, and a count of bytes


class Declined(Body):
    """Why a worker ends a transfer."""

    reason: Text = "it takes no weights"
    bad_input: bool = False
    fits_alone: bool = False  # only weights that are in use keep these out of its cache


# Planning.

MAX_SAMPLE_BYTES = 256 << 20  # several times any processor's cache
MAX_SAMPLE_SIDE = 4096
_Side = Annotated[int, Meta(gt=0, le=MAX_SAMPLE_SIDE, multiple_of=256)]
_Speeds = tuple[Positive, Positive, Positive, Positive]  # as the planner's Speeds


class PlanTag(StrEnum):
    """What a planner asks of a worker. Each is answered under its own tag, or refused."""

    DESCRIBE = "describe"  # answered by Description
    TIME_MACHINE = "time_machine"  # TimingRequest, answered by Timings
    EXPECT = "expect"  # LinkRequest
    TIME_LINK = "time_link"  # LinkRequest, answered by LinkTimes
    EXPECT_EXCHANGE = "expect_exchange"  # ExchangeRequest, answered by ExchangePort
    TIME_EXCHANGE = "time_exchange"  # ExchangeRequest, answered by LinkTimes


class Description(Body, kw_only=True):
    """A rank's free memory and own flags. Sizes are bytes, and 0 stands for a flag not given."""

    host: Name
    setup: Name  # the same for ranks that must be equally fast
    # Free memory, with what the rank holds now, by the name of the host or control group.
    pools: Annotated[dict[Name, Count], Meta(min_length=1, max_length=32)]
    device_pool: Annotated[dict[Name, Count], Meta(max_length=1)]  # its GPU's own, if it has one
    max_memory: Count
    idle: Count  # its process without a model
    threads: Count
    cores: Count  # the host's
    gpu_layers: Annotated[int, Meta(ge=-1)]  # -1 leaves it to the plan
    gpu_is_optional: bool  # no flag asked for it
    gpu_shares_memory: bool
    cpu_moe: bool
    expert_cache: Count
    expert_slots: Count
    prefetch: bool
    repacks: bool
    has_model: bool
    storage: Count  # for weights from a head
    expert_peers: list[str]  # those that alone hold the experts of `expert_patterns`
    expert_patterns: list[str]
    can_group: bool = False  # none of its own flags counts on a ring of lone ranks

    @property
    def cap(self) -> float:
        """What --max-memory leaves."""
        return max(self.max_memory - self.idle, 0) if self.max_memory else float("inf")


class Sample(NamedTuple):
    """What to time: gated MLPs, `size` bytes of them in all."""

    weight_type: str
    hidden: _Side
    width: _Side
    size: Annotated[int, Meta(gt=0, le=MAX_SAMPLE_BYTES)]


class TimingRequest(Body):
    sample: Sample | None  # None for the disk alone
    has_experts: bool
    fresh: bool  # measure anew, whatever is cached

    def __post_init__(self) -> None:
        if self.sample and self.sample.weight_type not in WEIGHT_TYPES:
            raise WireError("the sample's weight_type is not known here")


class Timings(Body, kw_only=True):
    """How fast a rank computes and reads its disk."""

    speeds: _Speeds  # of its GPU, or without one the same as the next
    processor: _Speeds
    disk: Positive
    drive: Name  # empty if no other rank can share it


class LinkRequest(Body):
    address: Name  # of the rank at the link's other end
    fresh: bool = False


class ExchangeRequest(Body):
    """Has two ranks form a group for a moment, and time its exchange."""

    address: Name  # of the other rank
    secret: bytes
    port: Port = 0  # for the one that dials: the other's answer


class ExchangePort(Body):
    port: Port  # as in Accepted


# Losing the head.

_LinkList = Annotated[list[tuple[Name, Name, Positive, Amount]], Meta(max_length=MAX_RANKS**2)]


class Profile(Body):
    """What a head's planner has measured and placed, by the machines' addresses."""

    timings: dict[Name, Timings]
    links: _LinkList  # the two ends, bytes a second, and the delay
    exchanges: _LinkList
    loaded: dict[Name, list[Count]]  # layers


class Succession(Body):
    """All that a standby needs to go on as the head."""

    run: int
    head: Name  # this and the next are addresses
    own: Name
    turn: Count  # how many standbys come before it
    names: Annotated[dict[Name, Name], Meta(max_length=MAX_RANKS)]  # of each machine, by address
    absent: Addresses  # named workers that are lost or busy
    shares: dict[Name, Positive]  # of --layer-split, by address
    alias: Name  # under which the model is served
    options: dict[str, Any]  # the SUCCESSION_OPTIONS, which params check
    sampling: dict[str, Any]  # the server's defaults
    system: str | None
    profile: Profile

    def __post_init__(self) -> None:
        if not {self.head, self.own} <= self.names.keys():
            raise WireError("the succession does not name the head and the standby")


class Roster(Body):
    """A head's word to each of its workers, in the ring or not, whenever this changes."""

    run: int
    head: Text
    timeout: Annotated[float, Meta(ge=0.1, le=1e6)]  # its --peer-timeout
    left_out: Text  # why this worker is not in the ring; empty if it is
    standbys: Addresses = ()
    succession: Succession | None = None  # for a standby


class Depose(Body):
    """Asks a worker to agree that the head of this run is lost."""

    run: int
    successor: Name


class Deposed(Body):
    successor: Name  # to whom the worker has agreed; empty if it still follows a head


# The rendezvous under a launcher.


class RendezvousTag(StrEnum):
    """How ranks that a launcher started learn each other's addresses."""

    ARRIVED = "arrived"  # Arrived
    PEERS = "peers"  # PeerList


class Arrived(Body):
    """A worker's call to the head of its job."""

    job: str
    rank: int
    ranks: int
    host: Name  # with `port`, where the worker will listen
    port: int
    head: Name  # the address at which it reached the head


class PeerList(Body):
    peers: Addresses  # of every rank, in order
