import pytest

from tests.stacks import stacks


@pytest.fixture(scope="session")
def openmpi(tmp_path_factory):
    return stacks.open_mpi_5(tmp_path_factory.mktemp("openmpi"))


@pytest.fixture(scope="session")
def intelmpi(tmp_path_factory):
    return stacks.intel_mpi(tmp_path_factory.mktemp("intelmpi"))


@pytest.fixture(scope="session")
def mpich():
    return stacks.mpich()


@pytest.fixture(scope="session")
def cuda(tmp_path_factory):
    return stacks.cuda(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def slurm(running_clusters, monkeypatch):
    """With Slurm's default KillWait: on a busy machine, saving and leaving torch take over 5 s."""
    cluster = running_clusters("slurm", SLURM_EXTRA_CONF="KillWait=30")
    yield cluster.use(monkeypatch)
    cluster.clear()
