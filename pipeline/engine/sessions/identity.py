"""The hashes under which a model's sessions may have been saved by an earlier release."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import BlockConfig
from pipeline.model.files.settings import yarn_attention_factor
from pipeline.model.manifest import model_hash


def earlier_hashes(checkpoint: Checkpoint) -> Iterator[str]:
    """The other hashes that release 0.1.0 may have given to these same files.

    A hash covers the configuration. That release missed the sliding window that some GGUFs leave
    out, and took only one of the two factors of YaRN's attention scale.
    """
    config = checkpoint.config
    readings = zip(*map(_earlier_readings, config.blocks), strict=True)
    for blocks in set(readings) - {config.blocks}:
        earlier = copy.copy(checkpoint)
        earlier.config, earlier.known_hash = replace(config, blocks=blocks), None
        yield model_hash(earlier)


def _earlier_readings(block: BlockConfig) -> list[BlockConfig]:
    """The block with no window, with YaRN's usual factor alone, and with the stated one alone."""
    mixer: Any = block.mixer
    mixers = [replace(mixer, window=0) if getattr(mixer, "window", 0) else mixer, mixer, mixer]
    if (rope := getattr(mixer, "rope", None)) and rope.scaling == "yarn":
        usual = yarn_attention_factor(rope.factor)
        factors = usual, round(rope.attention_factor / usual, 12)
        mixers[1:] = [replace(mixer, rope=replace(rope, attention_factor=one)) for one in factors]
    return [replace(block, mixer=one) for one in mixers]
