"""The state of a server's ring, as /v1/cluster gives it."""

from dataclasses import asdict
from typing import Any

from ..cluster.control import Status, engine_info
from ..engine.ring import config_of, observer_of
from .models import Models


def survey(models: Models) -> dict[str, Any]:
    """For the event loop. It never waits."""
    ring, status = models.ring, models.status()
    if observer := observer_of(ring):
        info, (running, waiting) = observer.info(), observer.requests()
        ranks, links = observer.ranks(status), observer.links(status)
    else:  # no rank has been started yet
        alias, aliases, *_ = models.catalogue.lineup(models.preset)
        silent = [None] * len(ring.params.named_workers)
        info = engine_info(ring.params, Status(alias=alias, aliases=aliases), silent)
        running, waiting, ranks, links = 0, 0, [], []
    return info | {
        "state": status.state,
        "reason": status.reason,
        "recoveries": status.recoveries,
        "layers": config_of(ring).layers,
        "context": ring.context,
        "requests": {"running": running, "waiting": waiting + models.turns.waiting},
        "ranks": list(map(asdict, ranks)),
        "links": list(map(asdict, links)),
    }
