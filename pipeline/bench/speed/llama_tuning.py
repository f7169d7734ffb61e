"""Finds llama.cpp's best settings for each measure, as part of timing it.

No setting wins on every model and machine, so all that may win are run, and the slower ones drop
out over the first rounds. Each measure is credited to the remaining settings with the best median.
"""

import logging
from collections.abc import Callable
from statistics import median

from pipeline.bench.params import SpeedParams
from pipeline.bench.workloads import Workload, as_speed
from pipeline.errors import PipelineError

from .llama_cpp import LlamaRun, Settings

logger = logging.getLogger(__name__)

# The share of the best speed, in some measure, that keeps settings in after each round.
_BARS = (0.8, 0.95, 1.0)
_SPLIT_TENSORS = ("-sm", "tensor")
# The output matrix on the client, as ours is on the head, so that no logits cross a slow link.
_OUTPUT_ON_CLIENT = ("-ot", r"^(output|token_embd)\.weight$=CPU")


def candidates(
    workload: Workload, params: SpeedParams, rpc: bool, cache_type: str
) -> list[Settings]:
    flash = [params.against_flash_attn] if params.against_flash_attn else ["on", "off"]
    if cache_type == "q8_0":
        flash = ["on"]  # llama.cpp quantises its values only with it
    # Servers overlap on a prompt only in small batches. A fill is too slow to try two sizes.
    sizes = {
        "prompt": [32, 128] if rpc else [512, 128],
        "depth": [64 if rpc else 512],
        "streams": [512],
    }[workload.kind]
    if params.against_ubatch:
        sizes = [params.against_ubatch]
    caches: list[Settings] = [("-kvu",), ("-no-kvu",)] if workload.kind == "streams" else [()]

    found: list[Settings] = []
    if params.against_split != "tensor":
        for mode in flash:
            same = [("-fa", mode, "-ub", str(size), *cache) for size in sizes for cache in caches]
            found += [*same, (*same[0], *_OUTPUT_ON_CLIENT)] if params.link else same
    # A split by tensor crosses the links twice in every layer, which is hopeless on slow ones.
    worth_trying = rpc and "on" in flash and not params.link and not params.against_split
    if worth_trying or params.against_split == "tensor":
        size = params.against_ubatch or 512
        found.append(("-fa", "on", "-ub", str(size), *caches[0], *_SPLIT_TENSORS))
    return found


class Tuner:
    """llama.cpp's runs of one workload under each of the settings that may be its best."""

    def __init__(
        self,
        workload: Workload,
        settings_to_try: list[Settings],
        run: Callable[[Workload, Settings], LlamaRun],
    ) -> None:
        self.runs: dict[Settings, list[LlamaRun]] = {}
        self._workload, self._run = workload, run
        self._left = list(settings_to_try)
        self._rounds = 0

    def run_round(self) -> None:
        for settings in list(self._left):
            try:
                run = self._run(self._workload, settings)
            except PipelineError as error:
                # Only some builds and models can split tensors; everything else has to work.
                if settings[-2:] != _SPLIT_TENSORS or settings in self.runs or not self.runs:
                    raise
                logger.warning("Leaving out llama.cpp's split by tensor: %s", error)
                self._left.remove(settings)
            else:
                self.runs.setdefault(settings, []).append(run)
        bar = _BARS[min(self._rounds, len(_BARS) - 1)]
        self._rounds += 1
        self._left = [
            settings
            for settings in self._left
            if any(
                self._speed(settings, measure) >= bar * self._speed(self.winner(measure), measure)
                for measure in self._workload.measures
            )
        ]

    def winner(self, measure: str) -> Settings:
        """The best of the settings that ran in every round."""
        return max(self._left, key=lambda settings: self._speed(settings, measure))

    def values(self, settings: Settings, measure: str) -> list[float]:
        return [run.sample[measure] for run in self.runs[settings]]

    def _speed(self, settings: Settings, measure: str) -> float:
        return as_speed(measure, median(self.values(settings, measure)))
