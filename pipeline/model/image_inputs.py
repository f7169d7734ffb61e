"""What a batch's images mean for a stage's layers."""

import numpy as np

from pipeline.batch import Images
from pipeline.errors import StateError
from pipeline.kernels.interface import Floats

from .blocks.base import AHEAD


def deepstack_name(layer: int) -> str:
    return f"deepstack {layer}"


def check_images(images: Images, tokens: int, hidden: int, layers: range) -> None:
    """The batch may be another rank's."""
    end = rows = 0
    for first, count in images.runs:
        if first < end or first + count > tokens:
            raise StateError("a batch's images are not among its rows, in order")
        end, rows = first + count, rows + count
    sizes = {len(data) for data in images.deepstack[layers.start :]}
    if len(images.positions) not in (0, tokens) or sizes - {4 * rows * hidden}:
        raise StateError("a batch's positions or deepstack rows do not fit its images")


def image_inputs(images: Images, tokens: int, hidden: int, layers: range) -> dict[str, Floats]:
    """Further inputs of a step, each with a row for every token."""
    inputs = {}
    if images.both_ways and images.runs:
        ahead = inputs[AHEAD[images.both_ways]] = np.zeros((tokens, 1), np.float32)
        for first, count in images.runs:
            ahead[first : first + count, 0] = np.arange(count)[::-1]
    for layer, data in enumerate(images.deepstack):
        if layer in layers:
            # Adding -0.0 changes no bit of a text row.
            added = inputs[deepstack_name(layer)] = np.full((tokens, hidden), -0.0, np.float32)
            added[images.rows()] = np.frombuffer(data, np.float32).reshape(-1, hidden)
    return inputs
