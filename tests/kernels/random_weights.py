"""Random weights of every stored type, with their values."""

from pipeline.kernels import random_weights
from tests.kernels.reference_weights import values_of


def random_matrix(type, rows, columns, seed=0):
    stored = random_weights.random_matrix(type, rows, columns, seed)
    return stored, values_of(type, stored.read(0, rows), columns)
