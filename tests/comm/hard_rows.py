"""Rows that are hard on a codec, as a strategy for seeded property tests."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

LARGEST = float(np.finfo(np.float32).max)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def _beside(large):
    def make(random, width):
        row = random.standard_normal(width) / 100
        row[random.integers(width, size=3)] = large * random.choice([-1, 1], 3)
        return row

    return make


KINDS = {
    "zeros": lambda random, width: np.zeros(width) * random.choice([-1, 1]),
    "constant": lambda random, width: np.full(width, random.standard_normal()),
    "one-hot": lambda random, width: np.eye(1, width, random.integers(width))[0] * -7.3,
    "gaussian": lambda random, width: random.standard_normal(width),
    "positive": lambda random, width: random.random(width) + 5,
    "ties": lambda random, width: random.integers(-2, 3, width) / 2,
    "heavy tails": lambda random, width: random.standard_t(random.choice([1, 2, 4]), width),
    "sparse": lambda random, width: random.standard_normal(width) * (random.random(width) < 0.1),
    "1e5 beside small": _beside(1e5),
    "1e7 beside small": _beside(1e7),
    "1e30 beside small": _beside(1e30),
    "denormal": lambda random, width: random.standard_normal(width) * 1e-40,
    "largest": lambda random, width: random.standard_normal(width) * LARGEST,
    "every size": lambda random, width: (
        random.choice([-1, 1], width) * 10 ** random.uniform(-45, 39, width)
    ),
}


def rows_of(kinds, width, seed=0):
    random = np.random.default_rng(seed)
    rows = np.array([KINDS[kind](random, width) for kind in kinds])
    return rows.clip(-LARGEST, LARGEST).astype(np.float32)


widths = st.integers(1, 140) | st.sampled_from([1, 255, 256, 257, 509, 576, 960, 1021])
batches = st.builds(
    rows_of,
    st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=4),
    widths,
    st.integers(0, 1000),
)


def rms(x):
    """Of each row."""
    return np.sqrt(np.square(x, dtype=np.float64).mean(axis=-1))


def errors(x, y):
    return x.astype(np.float64) - y


def model_rows(count, width, seed=0):
    """Rows as a model might make them: a mean, uneven channels, and one of 16 tokens in each."""
    fixed, random = np.random.default_rng(width), np.random.default_rng([seed, 1])
    mean, deviations = 2 * fixed.standard_normal(width), np.exp(fixed.standard_normal(width) / 2)
    tokens = fixed.standard_normal((16, width))[random.integers(16, size=count)]
    rows = mean + deviations * (tokens + random.standard_normal((count, width)) / 2)
    return rows.astype(np.float32)
