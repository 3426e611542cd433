"""Horovod for CUDA and NCCL compiles, links and loads with no GPU."""

import json
from pathlib import Path

import pytest

BUILT = "import horovod.torch as hvd; print(bool(hvd.cuda_built()), bool(hvd.nccl_built()))"


def test_the_build_has_cuda_and_nccl(cuda):
    assert cuda.run("-c", BUILT).stdout.split() == ["True", "True"]
    assert "arch=compute_90" in cuda.build_log()


def test_a_job_on_gpus_takes_it(cuda):
    flags = ["--scheduler", "sge", "--gpus", 4, "--solver", "lenet_solver.yaml", "--dry-run"]
    assert "Engine horovod" in cuda.hpcdl("submit", *flags).stderr


def test_a_missing_compiler_module_is_named(cuda):
    """GCC 14's code needs a newer libstdc++ than Debian 12 has."""
    flags = ["--solver", "lenet_solver.yaml", "--ranks", 2, "--cpu", "--engine", "horovod"]
    done = cuda.hpcdl("train", *flags, env={"LD_LIBRARY_PATH": ""}, status=1)
    assert "Load the compiler that built it" in done.stderr


@pytest.mark.parametrize("engine", ["torch", "horovod"])
def test_lenet_trains_on_the_cpu_with_its_newer_torch(cuda, engine):
    assert cuda.run("-c", "import torch; print(torch.__version__)").stdout.startswith("2.14.1+cu")
    flags = ["--ranks", 2, "--cpu", "--engine", engine, "--run-dir", "run"]
    done = cuda.hpcdl("train", "--solver", "lenet_solver.yaml", *flags)
    assert f"2 ranks on 1 node, engine {engine}" in done.stderr
    assert json.loads(Path("run/result.json").read_text())["test"]["accuracy"] >= 0.83
