import pytest

from pipeline.kernels import gpus
from tests.gpu.cuda import standin as standins


@pytest.fixture(scope="session")
def built_standin(request):
    return standins.build(request.config.cache.mkdir("cuda"))


@pytest.fixture
def standin(built_standin, monkeypatch):
    """The stand-in driver. A test fails if it leaves a finding of the driver's untaken."""
    built_standin.install(monkeypatch)
    built_standin.take_findings()
    gpus._open.cache_clear()
    yield built_standin
    gpus._open.cache_clear()  # or later tests would find --device cuda open
    assert built_standin.take_findings() == []
    assert built_standin.contexts() == 0
