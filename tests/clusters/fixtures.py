"""Real Slurm and Grid Engine clusters in private namespaces, and stand-ins for LSF and PBS."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import eventually, require

HERE = Path(__file__).parent
DAEMONS = {"slurm": "/usr/sbin/slurmctld", "sge": "/usr/sbin/sge_qmaster"}
FAKE_COMMANDS = {
    "lsf": "bsub bjobs bkill bhist blaunch bqueues bhosts",
    "pbs": "qsub qstat qdel pbsdsh pbsnodes",
}


@dataclass
class Cluster:
    scheduler: str
    folder: Path

    def use(self, monkeypatch):
        monkeypatch.setenv("PATH", f"{self.folder / 'bin'}:{os.environ['PATH']}")
        monkeypatch.delenv("HPCDL_SITE", raising=False)
        return self

    def run(self, program, *arguments, check=True):
        command = [self.folder / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=check).stdout

    def on(self, host, *command):
        return self.run("on", host, *command)

    def crash(self, host):
        subprocess.run([HERE / f"{self.scheduler}-down.sh", self.folder, host], check=True)

    def queued(self):
        """The ids of the jobs that wait or hold nodes."""
        if self.scheduler == "slurm":
            return self.run("squeue", "-h", "-o", "%i").split()
        return [line.split()[0] for line in self.run("qstat").splitlines()[2:]]

    def clear(self):
        if jobs := self.queued():
            self.run(*(["scancel"] if self.scheduler == "slurm" else ["qdel"]), *jobs, check=False)
            eventually(lambda: not self.queued())  # else the next test's job has fewer nodes


@contextmanager
def started(scheduler, **settings):
    require(os.geteuid() == 0, f"a test {scheduler} cluster needs root")
    require(os.path.exists(DAEMONS[scheduler]), f"{scheduler} is not installed (see .ci/run)")
    folder = Path(tempfile.mkdtemp(prefix=f"{scheduler}-", dir="/tmp"))  # sockets need short paths
    environment = {"PATH": "/usr/sbin:/usr/bin", **{k: str(v) for k, v in settings.items()}}
    try:
        up = [HERE / f"{scheduler}-up.sh", folder]
        subprocess.run(up, env=environment, check=True, stdout=subprocess.DEVNULL)
        yield Cluster(scheduler, folder)
    finally:
        subprocess.run([HERE / f"{scheduler}-down.sh", folder], check=False)
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def running_clusters():
    """Each worker starts a cluster when it first needs one, and keeps it."""
    with ExitStack() as stack:
        clusters = {}

        def get(scheduler):
            if scheduler not in clusters:
                clusters[scheduler] = stack.enter_context(started(scheduler))
            return clusters[scheduler]

        yield get


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in DAEMONS])
def cluster(request):
    """Each real scheduler in turn: two nodes of 8 CPUs and 4 fake GPUs."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def slurm(running_clusters, monkeypatch):
    yield running_clusters("slurm").use(monkeypatch)
    running_clusters("slurm").clear()


@pytest.fixture
def sge(running_clusters, monkeypatch):
    yield running_clusters("sge").use(monkeypatch)
    running_clusters("sge").clear()


@pytest.fixture
def fake(tmp_path_factory, monkeypatch):
    """`fake("lsf")` or `fake("pbs")`. Its hosts are all this machine, unless `on` is given."""

    def install(scheduler, *, on=None, site=""):
        folder = tmp_path_factory.mktemp(scheduler)
        (folder / "bin").mkdir()
        for name in FAKE_COMMANDS[scheduler].split():
            program = folder / "bin" / name
            script = HERE / "fake_scheduler.py"
            program.write_text(
                f'#!/bin/sh\nexec {sys.executable} -S {script} {folder} {name} "$@"\n'
            )
            program.chmod(0o755)
        found = Cluster(scheduler, folder).use(monkeypatch)
        if on:
            monkeypatch.setenv("FAKE_ON", str(on.folder))
        else:  # so that nothing looks the invented host names up
            (folder / "site.yaml").write_text(f"scheduler: {scheduler}\ninterface: lo\n{site}")
            monkeypatch.setenv("HPCDL_SITE", str(folder / "site.yaml"))
        return found

    return install
