"""What a cluster key costs: `python scripts/key_cost.py MODEL`.

Two rings of local ranks, one with a key and one without, answer the same prompt in turn. They are
loaded afresh many times, and each load gives one ratio, since where a ring's memory lands changes
its speed for as long as it lives.
"""

import argparse
import os
import tempfile
from statistics import median

from pipeline import Ring
from pipeline.bench.ratios import compare
from pipeline.comm.keys import KEY_VARIABLE, create_key_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--local", type=int, default=2, help="ranks, of one thread each")
    parser.add_argument("--loads", type=int, default=12)
    parser.add_argument("--pairs", type=int, default=6, help="after each load")
    parser.add_argument("--tokens", type=int, default=16, help="in each answer")
    flags = parser.parse_args()
    os.environ.pop(KEY_VARIABLE, None)

    def decode(ring: Ring) -> float:
        answer = ring.generate("Hello", raw=True, temp=0, ignore_eos=True, max_tokens=flags.tokens)
        return answer.decode_tokens_per_s

    with tempfile.TemporaryDirectory() as folder:
        create_key_file(key := os.path.join(folder, "key"))
        speeds: dict[str | None, list[float]] = {key: [], None: []}
        options = {"local": flags.local, "threads": 1, "draft": "none"}
        for load in range(flags.loads):
            order = [key, None] if load % 2 else [None, key]
            with (
                Ring(flags.model, **options, cluster_key=order[0]) as first,
                Ring(flags.model, **options, cluster_key=order[1]) as second,
            ):
                turns = list(zip(order, (first, second), strict=True))
                for _, ring in turns:
                    decode(ring)
                taken: dict[str | None, list[float]] = {key: [], None: []}
                for _ in range(flags.pairs):
                    for name, ring in turns:
                        taken[name].append(decode(ring))
                    turns.reverse()
            for name, values in taken.items():
                speeds[name].append(median(values))
    ratio = compare(speeds[key], speeds[None])
    interval = " (95%: {:.3f} to {:.3f})".format(*ratio.interval) if ratio.interval else ""
    print(
        f"decode tokens/s: {median(speeds[key]):.1f} with a key, {median(speeds[None]):.1f} without"
    )
    print(f"median ratio of {len(speeds[key])} loads: {ratio.paired:.3f}{interval}")


if __name__ == "__main__":
    main()
