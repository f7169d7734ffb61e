import os

import pytest

from pipeline.errors import InputError
from pipeline.kernels import gpus
from pipeline.kernels.gpu import opencl
from tests.gpu.tools import require


@pytest.fixture(scope="session")
def pocl(request):
    """The OpenCL device that PoCL makes of this machine's CPU.

    Every test process shares the programs that PoCL compiles, through pytest's cache.
    """
    os.environ.setdefault("POCL_CACHE_DIR", str(request.config.cache.mkdir("pocl")))
    try:
        found = [info.driver.startswith("Portable Computing") for info in opencl.devices()]
    except InputError:
        found = []
    require(any(found), "needs PoCL")
    return opencl.open_device(found.index(True))


@pytest.fixture(scope="module")
def on_pocl(pocl):
    """What --device calls PoCL. The tests of one module share the open device."""
    gpus._open.cache_clear()
    yield pocl.info.name
    gpus._open.cache_clear()
