"""The statistics that `shaped` needs at each cut, from text that the model itself generates.

The head takes the rows from rank to rank by calls, outside the ring's batches, so it sees every
cut, and no trace, dump or count of traffic holds them. The seed is fixed.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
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


@dataclass(frozen=True)
class StatisticsSource:
    """Finds the statistics of a loaded ring's cuts, in the cache or else by running the model."""

    params: ContextParams
    checkpoint: Checkpoint
    ask: Ask
    embed: Callable[[Sequence[int]], Floats]
    logits: Callable[[Floats], Floats]

    def __call__(self, plan: Plan, cuts: Collection[int]) -> dict[int, bytes]:
        """By cut, which is the first layer after a link."""
        stages = sorted(
            (window.stop, rank, lap)
            for rank in plan.leaders
            for lap, window in enumerate(plan.assignments[rank].windows)
        )
        paths = self._paths([cut for cut, _, _ in stages])
        found = {cut: self._load(paths[cut]) for cut in cuts}
        if not all(found.values()):
            for cut, rows in self._generate(stages).items():
                found[cut] = statistics.fit(np.concatenate(rows))
                save_record(paths[cut], found[cut])
        return {cut: found[cut] for cut in cuts}

    def _paths(self, cuts: Sequence[int]) -> dict[int, Path]:
        """The rows are rounded at every cut on the way, so each cut's depend on all the others."""
        params = self.params
        model = model_hash(self.checkpoint), params.quant, params.cache_type
        method = statistics.VERSION, self._rounds, SEQUENCES, self._tokens
        folder = cache_folder("statistics", params.cache_dir)
        return {cut: folder / key_for(model, method, tuple(cuts), cut) for cut in cuts}

    @property
    def _tokens(self) -> int:
        return min(TOKENS, self.checkpoint.config.context)

    @property
    def _rounds(self) -> int:
        return -(-statistics.most_examples(self.checkpoint.config.width) // (SEQUENCES * TOKENS))

    def _load(self, path: Path) -> bytes:
        data = load_record(path) or b""
        with suppress(WireError):
            statistics.read(data, self.checkpoint.config.width)
            return data
        return b""

    def _generate(self, stages: Sequence[tuple[int, int, int]]) -> dict[int, list[Floats]]:
        """The rows at each cut, for samples at a temperature of 1 that begin at random tokens."""
        config, random = self.checkpoint.config, np.random.RandomState(0)  # whose stream is frozen
        seen: dict[int, list[Floats]] = {cut: [] for cut, _, _ in stages}
        total = self._rounds * SEQUENCES * self._tokens
        with Progress("fitting shaped to the model", total, "tokens", is_reported=True) as progress:
            for position in [*range(self._tokens)] * self._rounds:
                if not position:
                    tokens = random.randint(config.vocabulary, size=SEQUENCES).tolist()
                rows = rotated.encode(FORWARD_BITS, self.embed(tokens))
                for cut, rank, lap in stages:
                    step = Forward(lap, position, tuple(tokens), rows, position == self._tokens - 1)
                    rows = self.ask(rank, Tag.FORWARD, step).data
                    x = rotated.decode(FORWARD_BITS, memoryview(rows), SEQUENCES, config.width)
                    if position:  # the first row of a sequence is like no other
                        seen[cut].append(x)
                tokens = _sample(self.logits(x), random.random_sample(SEQUENCES))
                progress.advance(SEQUENCES)
        return seen


def _sample(logits: Floats, draws: np.ndarray) -> list[int]:
    require_finite(logits, "the output matrix")
    mass = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1, dtype=np.float64)
    return [int(row.searchsorted(draw * row[-1])) for row, draw in zip(mass, draws, strict=True)]
