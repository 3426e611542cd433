"""Horovod for CUDA and NCCL compiles, links and loads with no GPU."""

BUILT = "import horovod.torch as hvd; print(bool(hvd.cuda_built()), bool(hvd.nccl_built()))"


def test_the_build_has_cuda_and_nccl(cuda):
    assert cuda.run("-c", BUILT).stdout.split() == ["True", "True"]
    assert "arch=compute_90" in cuda.build_log()


def test_a_job_on_gpus_takes_it(cuda):
    flags = ["--scheduler", "sge", "--gpus", 4, "--solver", "lenet_solver.yaml", "--dry-run"]
    assert "Engine horovod" in cuda.hpcdl("submit", *flags).stderr
