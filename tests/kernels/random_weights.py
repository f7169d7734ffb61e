"""Random weights of every stored type, with the values that gguf-py gives them."""

import gguf
import numpy as np

from pipeline.kernels import random_weights


def random_matrix(type, rows, columns, seed=0):
    stored = random_weights.random_matrix(type, rows, columns, seed)
    values = gguf.dequantize(stored.read(0, rows), gguf.GGMLQuantizationType[type])
    return stored, np.array(values, dtype=np.float32)
