"""The plans that `pipeline-ctl plan` shows, for live or described machines. No ring is started."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.model.lora.fit import open_model
from pipeline.model.shard import Backends
from pipeline.model.tokenizer import load_tokenizer
from pipeline.params import ContextParams
from pipeline.placement import check_split

from .choose import Choice, DoesNotFit, choose
from .costs import ModelCosts, model_costs
from .machines import Goal, Links, Machine
from .planner import Planner, goal_of, value_bytes


class Advice(NamedTuple):
    """A plan, with what it was made from."""

    choice: Choice
    goal: Goal
    machines: Sequence[Machine]  # with those that were left out
    links: Links


def advise(params: ContextParams, fresh: bool = False, draft: int = 0, other: int = 0) -> Advice:
    """Plans with this machine as the head. Workers may be idle or in use.

    `draft` and `other` are as for Planner.reserve.
    """
    checkpoint = open_model(params)
    # A head's own process counts against its memory, so this one is made as large.
    head_state = Backends(params), params.max_memory and load_tokenizer(checkpoint)
    members = [params.peers[0] if params.peers else "", *params.named_workers]
    if params.local:
        members = [f"local {rank}" for rank in range(params.local)]
    if params.discover:
        from pipeline.cluster.discovery import Finder

        with closing(Finder(params)) as finder:
            time.sleep(params.discover_wait)
            members += [found for found in sorted(finder.addresses()) if found not in members]
    planner = Planner(params, checkpoint, advises=True, fresh=fresh)
    planner.reserve(draft, other)
    choice = planner.choice(members)
    del head_state
    return _compared(
        planner.model, Advice(choice, goal_of(params), planner.machines, planner.links)
    )


def advise_on(params: ContextParams, machines: Sequence[Machine], links: Links) -> Advice:
    """Plans for described machines. The flags that a rank has for itself apply to all of them."""
    model = model_costs(open_model(params), params.quant, params.cache_type)
    goal = replace(goal_of(params), shares=params.split)
    if params.split and params.group_size == 1:
        check_split(len(model.layers), params.split, model.illegal_cuts)
        goal = replace(goal_of(params, model.place(len(machines), params.split)), shares=None)
    goal = replace(goal, value_bytes=value_bytes(params, model.hidden))
    cpu_moe = params.keeps_experts_on_cpu
    machines = [
        replace(
            machine,
            expert_cache=params.expert_cache,
            expert_slots=params.expert_slots,
            prefetch=params.prefetch == "on",
            gpu=machine.gpu and machine.gpu._replace(layers=params.gpu_layers, cpu_moe=cpu_moe),
        )
        for machine in machines
    ]
    return _compared(model, Advice(choose(model, machines, links, goal), goal, machines, links))


def _compared(model: ModelCosts, advice: Advice) -> Advice:
    """Where the flags ask for groups, the plain ring is shown beside them too."""
    choice, goal, machines, links = advice
    if choice.layout.has_groups and not choice.other:
        with suppress(DoesNotFit, InputError):
            plain = choose(model, machines, links, replace(goal, group=1), hint=False)
            return advice._replace(choice=choice._replace(other=plain))
    return advice
