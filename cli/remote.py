"""How pipeline-ctl finds other machines' ranks, and asks them all one question."""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from pipeline import ContextParams, PipelineError
from pipeline.cluster.protocol import ControlTag, Identity, Refused, Tag, rank_name
from pipeline.comm.calls import Call
from pipeline.comm.keys import key_of
from pipeline.comm.schema import Body

log = logging.getLogger("pipeline")
Answer = TypeVar("Answer")


def addresses_of(params: ContextParams) -> list[str]:
    """Every entry of --peers, and the workers that --discover hears."""
    found = []
    if params.discover:
        from pipeline.cluster.discovery import Finder

        with closing(Finder(params)) as finder:
            time.sleep(params.discover_wait)
            found = finder.addresses()
        if not found:
            log.warning("no worker was heard; pipeline-ctl doctor may say why")
    return list(dict.fromkeys([*params.peers, *found]))


def ask_all(
    params: ContextParams,
    addresses: Iterable[str],
    tag: ControlTag,
    question: Body,
    kind: type[Answer],
) -> tuple[dict[str, Answer], bool]:
    """Each rank's answer by its name and address, and whether any failed to give one.

    The first of several --peers is the head, which need not run, and has no cache of weights.
    """
    key, head = key_of(params), params.peers[0] if len(params.peers) > 1 else None

    def ask(address: str) -> tuple[str, Answer] | bool:
        try:
            with Call(address, key, params.peer_timeout, keep_alive=True) as call:
                name = rank_name(call.ask(Tag.HELLO).read(Identity).name, address)
                answer = call.ask(tag, question)
            if answer.tag == Tag.REFUSED:
                raise PipelineError(f"{name} refuses: {answer.read(Refused).reason}")
            return answer.tag == tag and (name, answer.read(kind))
        except PipelineError as error:
            if address != head:
                log.warning("%s", error)
            return address != head

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, addresses))
    return dict(one for one in answers if isinstance(one, tuple)), True in answers
