"""What the head gives each worker for an epoch: first its seat, and then its weights."""

from collections.abc import Callable, Sequence
from functools import partial

from ..comm.calls import Call
from ..datatypes import resolve
from ..errors import RingError
from ..model.checkpoint import Checkpoint
from ..model.manifest import describe
from ..options import pick
from ..params import CommParams, ContextParams
from ..placement import Assignment, Plan
from .epoch import Epoch, Offer
from .head import Head
from .protocol import LENT_OPTIONS, SHARED_OPTIONS, rank_name
from .seat import Seat
from .setback import Fault, Setback, own_failure
from .steering import link_entries
from .weights import WeightsRefused, piece_bytes, supply


def address_for(head: Head, worker: str) -> str:
    """The head's own, as this worker is to dial it."""
    neighbourhood = head.port.neighbourhood
    try:
        return neighbourhood.own_address(neighbourhood.dial(worker))
    except RingError as error:
        raise Setback(str(error), Fault.RANK, worker) from None


def entries_for(params: ContextParams, comm: CommParams, ring: Sequence[str]) -> list[str]:
    """Each link's datatype with every option spelt out, so that the head's defaults hold."""
    entries = link_entries(comm.datatype, (ring[0], *params.named_workers), ring)
    return [resolve(entry).text for entry in entries]


def make_offer(
    head: Head, checkpoint: Checkpoint, comm: CommParams, plan: Plan, number: int
) -> Offer:
    """For the head's epoch of this number, from 1."""
    params, config, workers = head.port.params, checkpoint.config, plan.members[1:]
    about = params.model, config.layers, config.hidden
    seat = Seat(head.run + number, 0, plan.members, plan.assignments[0], *about)
    entries = entries_for(params, comm, plan.members)
    options = params.as_options() | comm.as_options() | {"layer_split": params.split}
    common = {
        "run": head.run,
        "process": head.port.process,
        "peers": ",".join(params.peers),
        "manifest": describe(checkpoint, []),
        "any_model": bool(head.lineup.aliases),
    }
    attaches = []
    for rank, address in enumerate(workers, start=1):
        ring = (address_for(head, address), *workers)
        theirs = seat._replace(rank=rank, ring=ring, assignment=plan.assignments[rank])
        lent = pick(options, SHARED_OPTIONS + LENT_OPTIONS) | {"comm_datatype": entries[rank]}
        place = params.peers.index(address) if address in params.peers else 0
        attaches.append(common | theirs.as_meta() | {"options": lent, "place": place})
    is_first = number == 1 and not head.lineup.follows and set(workers) <= set(params.named_workers)
    return Offer(seat, attaches, comm, entries, is_first)


def provide(
    head: Head, checkpoint: Checkpoint, epoch: Epoch, rank: int, assignment: Assignment
) -> None:
    """See that a worker has its layers, and have it load them. It needs a thread of its own."""

    def check() -> None:
        if epoch.failure or epoch.over.done():
            raise RingError("the epoch is over")

    seat, strict = epoch.seat, rank in epoch.strict
    try:
        where = seat.ring[rank], seat.name(rank)
        model_hash = send_layers(head, checkpoint, *where, assignment, strict, check)
        head.call(partial(epoch.load, rank, model_hash))
    except Setback as setback:
        head.call(partial(epoch.fail, setback))


def send_layers(
    head: Head,
    checkpoint: Checkpoint,
    address: str,
    name: str,
    assignment: Assignment,
    strict: bool,
    check: Callable[[], None],
) -> str:
    """Blocks until the worker has them, and returns the model's hash. Raises only Setback."""
    port = head.port
    try:
        names = checkpoint.layer_tensors(assignment.layers)
        dial, timeout = port.neighbourhood.dial(address), port.params.peer_timeout
        with Call(dial, port.key, timeout, check, name=name) as call:
            return supply(call, checkpoint, names, check, strict, piece=piece_bytes(port.params))
    except Setback:
        raise
    except WeightsRefused as error:
        raise Setback(
            str(error), Fault.WORK, address, bad_input=error.bad_input, refusal=True
        ) from error
    except RingError as error:
        raise Setback(str(error), Fault.RANK, address) from None
    except Exception as error:
        raise own_failure(rank_name(0, port.neighbourhood.own_address()), error) from error
