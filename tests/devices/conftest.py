import tempfile

import pytest

from pipeline.kernels import gpus
from tests.devices.stand_in import install
from tests.gpu.conftest import pocl  # noqa: F401


@pytest.fixture(autouse=True)
def own_gpus(monkeypatch, tmp_path):
    """Each test is a new machine, on which no rank has opened a GPU."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    gpus._open.cache_clear()
    yield
    gpus._open.cache_clear()


@pytest.fixture
def cue(tmp_path):
    return tmp_path / "cue"


@pytest.fixture
def card(monkeypatch, cue, pocl):  # noqa: F811
    """Call it to give this process a stand-in for a GPU."""

    def new(**settings):
        gpus._open.cache_clear()
        install(monkeypatch.setattr, cue, **settings)

    return new
