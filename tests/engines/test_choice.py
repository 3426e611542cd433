"""Which engine a job gets, and so whether mpirun or the scheduler starts its ranks."""

import sys
from pathlib import Path

import pytest

from hpcdl.base.errors import InputError
from hpcdl.base.horovod import horovod_gpu_support
from hpcdl.launch import engine
from hpcdl.launch.mpi_use import may_need_mpirun
from hpcdl.queueing.prepare import prepare
from hpcdl.runs.request import Request
from tests.support import SCRIPTS, hpcdl

HOROVOD = "import horovod.torch as hvd\n"
TRAIN = ["python", "train.py"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "import os, json, torch.distributed as dist\ndist.init_process_group('nccl')"},
        {"train.py": '"""Not Horovod."""\n# import horovod\nimport numpy\nmodel.eval()'},
        {"train.py": "\ufeffimport net\r\n", "net.py": "import train, torch", "other.py": HOROVOD},
        {"train.py": "from lib import net", "lib/net.py": "", "lib/unused.py": HOROVOD},
        {"train.py": "import pathspec\nfrom hpcdl import walltime"},  # an installed one is read
        {"train.py": (SCRIPTS / "ddp.py").read_text()},
        {"train.py": (SCRIPTS / "with_lightning.py").read_text()},
    ],
)
def test_a_script_whose_imports_show_no_mpi_needs_no_mpirun(files):
    write(files)
    assert not may_need_mpirun(TRAIN, Path.cwd())


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "import os, horovod.torch as hvd"},
        {"train.py": "def main():\n    from mpi4py import MPI"},
        {"train.py": "import net", "net.py": "import comm", "comm.py": HOROVOD},
        {"train.py": "import lib.net", "lib/__init__.py": HOROVOD, "lib/net.py": ""},
        {"train.py": "from lib import comm", "lib/comm.py": HOROVOD},
        {"train.py": "from lib import *", "lib/__init__.py": "", "lib/comm.py": HOROVOD},
        {"train.py": "import a.b.c", "a/b/c.py": "from .. import comm", "a/comm.py": HOROVOD},
        {"train.py": "import a.b", "a/b.py": "from .comm import rank", "a/comm.py": HOROVOD},
        {"train.py": "import datasets", "datasets.py": HOROVOD},  # not the library
        {"train.py": "import shared", "on_path/shared.py": HOROVOD},
        {"train.py": "import own_lib", "site-packages/own_lib/__init__.py": HOROVOD},
        {"train.py": "import torch\ntorch.distributed.init_process_group('mpi')"},
        {"train.py": "import torch.distributed as d\nd.init_process_group(d.Backend.MPI)"},
        {"train.py": "import lightning\nlightning.Trainer(strategy='horovod')"},
        {"train.py": "import os\nos.environ['OMPI_COMM_WORLD_RANK']"},
        # Nothing shows what these will run.
        {"train.py": "import importlib\nimportlib.import_module(name)"},
        {"train.py": "__import__(name)"},
        {"train.py": "import subprocess"},
        {"train.py": "from os import system"},
        {"train.py": "import sys\nsys.path.insert(0, 'lib')\nimport net", "net.py": ""},
        {"train.py": "import only_on_the_nodes"},
        {"train.py": "import fast", "fast.so": ""},
        {"train.py": "print 'for another Python'"},
        {"made_by_before.py": ""},
    ],
)
def test_a_script_that_may_use_mpi_keeps_mpirun(files, monkeypatch):
    write(files)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    assert may_need_mpirun(TRAIN, Path.cwd(), "on_path")


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("python3.11 -u plain.py --lr 1", False),
        ("./plain.py", False),
        ("python -m plain", False),
        ("python -c pass", False),
        ("python plain.py --backend=mpi", True),
        ("python -m package", True),
        ("python -m cProfile plain.py", True),
        ("python -W ignore hvd.py", True),
        ("python link/hvd.py", True),
        ("bash run.sh", True),
        ("./a.out", True),
    ],
)
def test_each_form_of_command(line, needed):
    write({"plain.py": "", "hvd.py": "import net", "net.py": HOROVOD, "link/net.py": ""})
    write({"package/__init__.py": "", "package/__main__.py": HOROVOD})
    Path("link/hvd.py").symlink_to("../hvd.py")
    assert may_need_mpirun(line.split(), Path.cwd()) == needed


def engine_of(**fields):
    return prepare(Request(scheduler="slurm", nodes=2, **fields)).jobs[0].engine


@pytest.fixture
def cpu_horovod():
    if horovod_gpu_support() != "none":
        pytest.skip("needs a Horovod without CUDA")


@pytest.mark.horovod
@pytest.mark.parametrize(
    ("built", "on_gpus"), [("none", "torch"), ("host", "torch"), ("nccl", "horovod")]
)
def test_auto_takes_horovod_for_the_devices_that_it_can_drive(built, on_gpus, monkeypatch):
    monkeypatch.setattr(engine, "horovod_gpu_support", lambda: built)
    assert engine_of(solver="lenet_solver.yaml", cpu=True) == "horovod"
    assert engine_of(solver="lenet_solver.yaml", gpus=4) == on_gpus
    for work in ("time", "test", "features"):
        assert engine_of(command=["hpcdl", work], gpus=4) == on_gpus


@pytest.mark.horovod
def test_what_is_read_from_horovods_files_is_what_it_says_itself():
    import horovod.torch as hvd

    expected = "nccl" if hvd.nccl_built() else "host" if hvd.cuda_built() else "none"
    assert horovod_gpu_support() == expected


@pytest.mark.horovod
def test_scripts_on_gpus_with_a_horovod_that_has_no_cuda(cpu_horovod):
    ddp, own = ([sys.executable, str(SCRIPTS / name)] for name in ("ddp.py", "with_horovod.py"))
    assert engine_of(command=ddp, gpus=4) == engine_of(command=ddp, cpu=True) == "torch"
    assert engine_of(command=own, gpus=4) == engine_of(command=["true"], gpus=4) == "horovod"
    assert engine_of(command=ddp, gpus=4, engine="horovod") == "horovod"
    for work in ({"command": own}, {"solver": "lenet_solver.yaml"}, {}):
        with pytest.raises(InputError, match=r"without CUDA.*hpcdl setup horovod"):
            engine_of(**work, gpus=4, engine="horovod")


@pytest.mark.horovod
@pytest.mark.parametrize("command", ["time", "train"])
def test_ranks_on_this_machines_gpus_are_refused_before_they_start(cpu_horovod, command):
    flags = ["--solver", "lenet_solver.yaml", "--gpu", "0,1", "--engine", "horovod"]
    done = hpcdl(command, *flags, env={"CUDA_VISIBLE_DEVICES": "0,1"}, status=2)
    assert "built without CUDA" in done.stderr


@pytest.mark.horovod
@pytest.mark.parametrize("asked", ["auto", "horovod"])
def test_a_run_that_is_resumed_on_gpus_is_settled_again(cpu_horovod, fake, asked):
    fake("lsf")
    flags = ["--run-dir", "run", "--nodes", 2, "--cpu", "--engine", asked]
    work = ["--before", "no.sh", "--", "hpcdl", "time", "--model", "lenet"]
    write({"no.sh": "exit 1"})
    assert "Engine horovod" in hpcdl("submit", *flags, "--wait", *work, status=1).stderr
    done = hpcdl("resume", "run", "--gpus", 2, status=0 if asked == "auto" else 2)
    assert ("Engine torch" if asked == "auto" else "built without CUDA") in done.stderr
    hpcdl("wait", "run", status=1)
