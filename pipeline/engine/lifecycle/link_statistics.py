"""The statistics that `shaped` needs at each cut, from text that the model itself generates.

The head takes the rows from rank to rank by calls, outside the ring's batches, so it sees every
cut, and no trace, dump or count of traffic holds them. The seed is fixed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.cluster.protocol import FORWARD_BITS, Forward, Tag
from pipeline.cluster.transport.link_codecs import Ask
from pipeline.comm.codecs import rotated, statistics
from pipeline.errors import WireError
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import model_hash
from pipeline.model.shard import require_finite
from pipeline.params import ContextParams
from pipeline.placement import Plan
from pipeline.progress import Progress
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

SEQUENCES, TOKENS = 16, 64  # in one round, which so takes 1,024 positions of cache


@dataclass
class StatisticsSource:
    """Finds the statistics of a loaded ring's cuts, in the cache or else by running the model."""

    params: ContextParams
    checkpoint: Checkpoint
    ask: Ask
    embed: Callable[[Sequence[int]], Floats]
    logits: Callable[[Floats], Floats]
    _latest: dict[Path, bytes] = field(default_factory=dict)  # in case the disk is full

    def stored(self, plan: Plan) -> dict[int, bytes]:
        """By cut, which is the first layer after a link. Empty unless every cut has them."""
        found = {cut: self._load(path) for cut, path in self._paths(plan).items()}
        return found if all(found.values()) else {}

    def fit(self, plan: Plan, gives_up: Callable[[], bool]) -> Iterator[int]:
        """Store them, from samples at a temperature of 1 that begin at random tokens.

        Yields the count of tokens after each step but the last, which frees the ranks' caches.
        """
        config, random = self.checkpoint.config, np.random.RandomState(0)  # whose stream is frozen
        stages = _stages(plan)
        seen: dict[int, list[Floats]] = {cut: [] for cut, _, _ in stages}
        total = self._rounds * SEQUENCES * self._tokens
        with Progress("fitting shaped to the model", total, "tokens", is_reported=True) as progress:
            for position in [*range(self._tokens)] * self._rounds:
                if not position:
                    tokens = random.randint(config.vocabulary, size=SEQUENCES).tolist()
                rows, is_over = rotated.encode(FORWARD_BITS, self.embed(tokens)), gives_up()
                is_last = is_over or position == self._tokens - 1
                for cut, rank, lap in stages:
                    step = Forward(lap, position, tuple(tokens), rows, is_last)
                    rows = self.ask(rank, Tag.FORWARD, step).data
                    x = rotated.decode(FORWARD_BITS, memoryview(rows), SEQUENCES, config.width)
                    if position:  # the first row of a sequence is like no other
                        seen[cut].append(x)
                if is_over:
                    return
                tokens = _sample(self.logits(x), random.random_sample(SEQUENCES))
                progress.advance(SEQUENCES)
                if progress.done < total:
                    yield progress.done
        paths = self._paths(plan)
        self._latest = {paths[cut]: statistics.fit(np.concatenate(seen.pop(cut))) for cut in paths}
        for path, data in self._latest.items():
            save_record(path, data)

    def _paths(self, plan: Plan) -> dict[int, Path]:
        """The rows are rounded at every cut on the way, so each cut's depend on all the others."""
        params, cuts = self.params, tuple(cut for cut, _, _ in _stages(plan))
        model = model_hash(self.checkpoint), params.quant, params.cache_type
        method = statistics.VERSION, self._rounds, SEQUENCES, self._tokens
        folder = cache_folder("statistics", params.cache_dir)
        return {cut: folder / key_for(model, method, cuts, cut) for cut in cuts}

    @property
    def _tokens(self) -> int:
        return min(TOKENS, self.checkpoint.config.context)

    @property
    def _rounds(self) -> int:
        return -(-statistics.most_examples(self.checkpoint.config.width) // (SEQUENCES * TOKENS))

    def _load(self, path: Path) -> bytes:
        data = self._latest.get(path) or load_record(path) or b""
        with suppress(WireError):
            statistics.read(data, self.checkpoint.config.width)
            return data
        return b""


def _stages(plan: Plan) -> list[tuple[int, int, int]]:
    """The cut that each window of layers ends at, its rank and its lap, in the model's order."""
    return sorted(
        (window.stop, rank, lap)
        for rank in plan.leaders
        for lap, window in enumerate(plan.assignments[rank].windows)
    )


def _sample(logits: Floats, draws: np.ndarray) -> list[int]:
    require_finite(logits, "the output matrix")
    mass = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1, dtype=np.float64)
    return [int(row.searchsorted(draw * row[-1])) for row, draw in zip(mass, draws, strict=True)]
