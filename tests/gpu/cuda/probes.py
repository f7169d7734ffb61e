"""The kernels of probes.h, and arrays on a device."""

from pathlib import Path

import numpy as np

from pipeline.kernels.gpu.device import Launch, variant


def probe(name):
    return variant(str(Path(__file__).with_name("probes.h")), name, THREADS=64)


def upload(device, values):
    data = np.ascontiguousarray(values).view(np.uint8).ravel()
    buffer = device.allocate(len(data))
    device.write(buffer, 0, data)
    return buffer


def download(device, buffer, kind=np.float32):
    return device.read(buffer, 0, buffer.size).view(kind)


def scaling(device, x, factor, more=None, constant=0):
    count = x.size // 4
    arguments = (x, count, factor, more, constant)
    return Launch(device.compile(probe("scale")), (-(-count // 64), 1), arguments)
