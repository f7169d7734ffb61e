"""The state of a server's ring, as /v1/cluster gives it."""

from dataclasses import asdict
from typing import Any

from pipeline.cluster.rank.admin import Status, engine_info
from pipeline.engine.api.ring import config_of, monitor_of

from .models import Models


def cluster_status(models: Models) -> dict[str, Any]:
    """The body of /v1/cluster. Call it on the event loop; it never waits."""
    ring, status = models.ring, models.status()
    if monitor := monitor_of(ring):
        info, (running, waiting) = monitor.info(), monitor.requests()
        ranks, links = monitor.ranks(status), monitor.links(status)
    else:  # no rank has been started yet
        alias, aliases, *_ = models.catalogue.preset_info(models.preset)
        silent = [None] * len(ring.params.named_workers)
        info = engine_info(ring.params, Status(alias=alias, aliases=aliases), silent)
        running, waiting, ranks, links = 0, 0, [], []
    return info | {
        "state": status.state,
        "reason": status.reason,
        "recoveries": status.recoveries,
        "layers": config_of(ring).layers,
        "context": ring.context,
        "requests": {"running": running, "waiting": waiting + models.swap_queue.waiting},
        "ranks": list(map(asdict, ranks)),
        "links": list(map(asdict, links)),
    }
