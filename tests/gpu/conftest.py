import pytest

from pipeline.errors import InputError
from pipeline.kernels.gpu import opencl
from tests.kernels.test_foreign_isas import need


@pytest.fixture(scope="session")
def pocl():
    """The OpenCL device that PoCL makes of this machine's CPU."""
    try:
        found = [info.driver.startswith("Portable Computing") for info in opencl.devices()]
    except InputError:
        found = []
    need(any(found), "needs PoCL")
    return opencl.open_device(found.index(True))
