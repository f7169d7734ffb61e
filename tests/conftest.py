import pytest
from hypothesis import settings

from tests.processes import Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random Llama with 7 layers, and a context that takes long to fill."""
    from tests import tiny_models

    model = tiny_models.build("llama3", num_hidden_layers=7, max_position_embeddings=1 << 17)
    return str(tiny_models.save_safetensors(model, tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def alone(tiny):
    """A ring of one rank with that model: what every other ring must equal."""
    from pipeline import Ring

    with Ring(tiny, threads=1) as ring:
        yield ring


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.end_all()
