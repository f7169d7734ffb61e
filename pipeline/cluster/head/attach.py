"""What the head sends each worker for an epoch: its place in the ring, and then its weights."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from pipeline.cluster.failures import Fault, RingFailure, own_failure
from pipeline.cluster.protocol import INHERITED_OPTIONS, SHARED_OPTIONS, Attach, RankInfo, rank_name
from pipeline.cluster.transport.link_codecs import CodecChooser
from pipeline.cluster.weights import WeightsRefused, piece_bytes, supply
from pipeline.comm.calls import Call
from pipeline.errors import RingError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import describe
from pipeline.options import pick
from pipeline.placement import Assignment, Plan

from .coordinator import Coordinator
from .epoch import EpochSpec, HeadEpoch


def address_for(head: Coordinator, worker: str) -> str:
    """The head's own address, as this worker is to dial it."""
    address_book = head.endpoint.address_book
    try:
        return address_book.own_address(address_book.dial(worker))
    except RingError as error:
        raise RingFailure(str(error), Fault.RANK, worker) from None


def make_epoch_spec(
    head: Coordinator, checkpoint: Checkpoint, codecs: CodecChooser, plan: Plan, number: int
) -> EpochSpec:
    """Describe the ring of `plan`. `number` counts this head's epochs from 1."""
    params, config, workers = head.endpoint.params, checkpoint.config, plan.members[1:]
    about = params.model, config.layers, config.hidden
    info = RankInfo(head.run + number, 0, plan.members, plan.assignments[0], *about)
    links, manifest = codecs.resolve(plan.members), describe(checkpoint, [])
    options = params.as_options() | {"layer_split": params.split}
    attaches = []
    for rank, address in enumerate(workers, start=1):
        ring = (address_for(head, address), *workers)
        attach = Attach(
            run=head.run,
            process=head.endpoint.process,
            info=replace(info, rank=rank, ring=ring, assignment=plan.assignments[rank]),
            peers=params.peers,
            place=params.peers.index(address) if address in params.peers else 0,
            options=pick(options, SHARED_OPTIONS + INHERITED_OPTIONS),
            codec=links[rank],
            switched=codecs.switched,
            manifest=manifest,
            any_model=bool(head.preset_info.aliases),
        )
        attaches.append(attach)
    is_first = (
        number == 1 and not head.preset_info.follows and set(workers) <= set(params.named_workers)
    )
    return EpochSpec(info, attaches, links, is_first)


def send_weights(
    head: Coordinator, checkpoint: Checkpoint, epoch: HeadEpoch, rank: int, assignment: Assignment
) -> None:
    """See that a worker has its layers, and have it load them. It needs a thread of its own."""

    def check() -> None:
        if epoch.failure or epoch.over.done():
            raise RingError("the epoch is over")

    info, strict = epoch.info, rank in epoch.strict
    try:
        address, name = info.ring[rank], info.name(rank)
        model_hash = send_layers(head, checkpoint, address, name, assignment, strict, check)
        head.call(partial(epoch.load, rank, model_hash))
    except RingFailure as failure:
        head.call(partial(epoch.fail, failure))


def send_layers(
    head: Coordinator,
    checkpoint: Checkpoint,
    address: str,
    name: str,
    assignment: Assignment,
    strict: bool,
    check: Callable[[], None],
) -> str:
    """Send a worker the layers it lacks. Returns the model's hash, or raises RingFailure."""
    endpoint = head.endpoint
    try:
        names = checkpoint.layer_tensors(assignment.layers)
        dial, timeout = endpoint.address_book.dial(address), endpoint.params.peer_timeout
        with Call(dial, endpoint.key, timeout, check, name=name) as call:
            return supply(
                call, checkpoint, names, check, strict, piece=piece_bytes(endpoint.params)
            )
    except RingFailure:
        raise
    except WeightsRefused as error:
        raise RingFailure(
            str(error), Fault.WORK, address, bad_input=error.bad_input, refusal=True
        ) from error
    except RingError as error:
        raise RingFailure(str(error), Fault.RANK, address) from None
    except Exception as error:
        raise own_failure(rank_name(0, endpoint.address_book.own_address()), error) from error
