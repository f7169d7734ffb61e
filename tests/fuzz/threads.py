"""Work for ThreadSanitizer: `python -m tests.fuzz.threads FOLDER`, made by tests.fuzz.models.

Every variant runs on the pool, and those with experts also on the threads that read them.
"""

import sys
from pathlib import Path

from pipeline import Ring
from pipeline.model.config.feed_forward import ExpertsConfig

from .models import Models

PROMPTS = [list(range(150)), list(range(20, 90))]


def replies(path, **options):
    with Ring(path, backend="native", draft="none", **options) as ring:
        streams = [ring.stream(one, max_tokens=12, temp=0, ignore_eos=True) for one in PROMPTS]
        return [stream.result().tokens for stream in streams]


def main(models):
    for variant in models.variants:
        path, config = models.gguf(variant), models.checkpoint(variant).config
        settings = [{"threads": 3}, {"threads": 7}]
        if any(isinstance(block.feed_forward, ExpertsConfig) for block in config.blocks):
            reading = {"threads": 3, "chunk_kb": 4, "io_threads": 4, "expert_prefetch": "on"}
            settings += [reading | {"expert_slots": slots} for slots in (2, 9)]
        expected = replies(path, threads=1)
        for options in settings:
            assert replies(path, **options) == expected, (variant, options)
    print(f"{len(models.variants)} variants agree on any number of threads")


if __name__ == "__main__":
    main(Models(Path(sys.argv[1])))
