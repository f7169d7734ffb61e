"""Sending workers their layers before any ring needs them."""

from collections.abc import Iterator

from pipeline.cluster.plan.advice import advise
from pipeline.cluster.protocol import Identity, Tag, piece_bytes, rank_name
from pipeline.cluster.weights.listing import Cut
from pipeline.cluster.weights.sender import supply
from pipeline.comm.calls import Call
from pipeline.comm.keys import key_of
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.slices import tensors_for
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import shown_layers


def send_ahead(params: ContextParams, checkpoint: Checkpoint) -> Iterator[str]:
    """Give each worker what today's plan would give it. Yields a line for each."""
    choice = advise(params).choice
    plan = choice.plan
    for part, assignment in list(zip(choice.layout.parts, plan.assignments, strict=True))[1:]:
        address, (names, rows) = part.machine.name, tensors_for(checkpoint, assignment)
        with Call(address, key_of(params), params.peer_timeout) as call:
            call.name = rank_name(call.ask(Tag.HELLO).read(Identity).name, address)
            supply(call, checkpoint, names, piece_bytes(params), cut=Cut(rows, params.quant))
        layers = shown_layers((window.start, window.stop) for window in assignment.windows)
        yield f"{call.name} has layers {layers}, of {shown_size(part.weights + part.on_disk)}."
    for address, why in plan.left_out:
        yield f"{address} gets none: {why}."
