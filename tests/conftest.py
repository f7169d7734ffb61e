import gc
import subprocess
import sys
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.fork_server import Forked, ForkServer
from tests.processes import Launcher

LONGEST = ("tests/gpu/", "tests/kernels/test_foreign_isas.py", "tests/engine/test_real_model.py")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    # The longest files go first, so that no worker is left with one of them at the end.
    items.sort(key=lambda one: not one.nodeid.startswith(LONGEST))
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[one for one in items if is_slow(one)])
        items[:] = [one for one in items if not is_slow(one)]


def is_slow(item):
    if mark := item.get_closest_marker("slow_unless"):
        return any(item.callspec.params[name] not in kept for name, kept in mark.kwargs.items())
    return item.get_closest_marker("slow") is not None


def pytest_collection_finish():
    """A full collection over all that torch and transformers define would stall every thread."""
    gc.freeze()


def pytest_configure(config):
    """Before collection, so that nothing a test imports or starts can reach the user's cache."""
    examples = 100 if config.getoption("--all") else 30
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=examples)
    settings.load_profile("seeded")
    folder = tempfile.TemporaryDirectory(prefix="pipeline-tests-", ignore_cleanup_errors=True)
    patch = pytest.MonkeyPatch()
    patch.setenv("PIPELINE_CACHE_DIR", folder.name)
    patch.setenv("PIPELINE_NO_GPU", "1")  # a test that wants one names it
    patch.setenv("OMP_NUM_THREADS", "1")  # idle threads of torch and numpy would spin on our cores
    patch.delenv("PIPELINE_CLUSTER_KEY", raising=False)
    patch.delenv("PIPELINE_API_KEY", raising=False)
    # Or each of the hundreds of processes that the tests start would compile all it imports.
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(scope="session", autouse=sys.platform == "linux")
def fork_server():
    """Forks the ranks that tests launch, and the workers of a `local` ring in this process."""
    from pipeline.cluster.launch import local

    with closing(ForkServer()) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Forked, "shared_server", server)
        patch.setattr(local, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": Forked}))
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


@pytest.fixture
def new_receiver(tmp_path):
    """Starts weight receivers, which share a cache unless they are given another's name."""
    from tests.cluster.weight_receivers import ListeningReceiver

    started = []

    def start(cache="cache", **options):
        started.append(ListeningReceiver(tmp_path / cache, **options))
        return started[-1]

    yield start
    for one in started:
        one.close()
