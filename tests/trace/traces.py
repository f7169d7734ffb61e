"""What every trace file must satisfy, checked on the raw JSON as any other reader would."""

import json
from collections import defaultdict
from itertools import pairwise

ARROW = {"s": "send", "t": "receive", "f": "decode"}


def load(path):
    """The file's `otherData`, and its slices by (rank, kind, batch)."""
    content = json.loads(path.read_text())
    events = content["traceEvents"]
    named = {(one["pid"], one["tid"]) for one in events if one["name"] == "thread_name"}
    threads, slices = defaultdict(list), {}
    for one in events:
        if one["ph"] == "X":
            threads[one["pid"], one["tid"]].append(one)
            slices[one["pid"] - 1, one["name"], one["args"]["batch"]] = one
    assert set(threads) <= named
    for thread in threads.values():
        assert all(one["ts"] >= 0 and one["dur"] > 0 for one in thread)
        assert all(one["ts"] + one["dur"] <= later["ts"] for one, later in pairwise(thread))
    ranks = len(content["otherData"]["ranks"])
    arrows = [one for one in events if one["ph"] in ARROW]
    for arrow in arrows:
        batch, sender = divmod(arrow["id"], ranks)
        holder = slices[(sender + (arrow["ph"] != "s")) % ranks, ARROW[arrow["ph"]], batch]
        assert (arrow["pid"], arrow["tid"]) == (holder["pid"], holder["tid"])
        assert holder["ts"] < arrow["ts"] < holder["ts"] + holder["dur"]
    assert len(arrows) == sum(kind in ARROW.values() for _, kind, _ in slices)
    return content["otherData"], slices
