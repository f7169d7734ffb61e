import pytest

from tests.cluster.expert_peers.peers import start_peer
from tests.in_process import saved
from tests.processes import Launcher, free_peers


@pytest.fixture(scope="session")
def moe():
    """3 layers of 6 experts, 3 of them for each token."""
    return str(saved("granite-moe"))


@pytest.fixture(scope="session")
def peers(tmp_path_factory):
    """The addresses of three workers without a model, which no test may stop."""
    folder = tmp_path_factory.mktemp("peers")
    launcher, addresses = Launcher(folder), free_peers(3)
    started = [start_peer(launcher, at, folder / str(i)) for i, at in enumerate(addresses)]
    for process in started:
        process.await_log("waiting")
    yield addresses
    launcher.end_all()
