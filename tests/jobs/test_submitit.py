"""submitit's arrays, and its recipe for torch.distributed."""

import os

import pytest
import submitit
from submitit.core.utils import FailedJobError

from hpcdl.queueing import sweep
from tests.support import hpcdl_json


def executor(folder="logs", scheduler=None, **parameters):
    made = submitit.AutoExecutor(folder=folder, cluster="hpcdl", hpcdl_scheduler=scheduler)
    made.update_parameters(**parameters)
    return made


@pytest.mark.slurm
def test_map_array_is_one_slurm_array_whose_jobs_fail_and_continue_alone(slurm):
    class Divide(submitit.helpers.Checkpointable):
        def __call__(self, number):
            if number == 2 and os.environ["HPCDL_ATTEMPT"] == "1":
                os._exit(75)
            own = submitit.JobEnvironment()
            print("dividing by", number)
            return 4 / number, own.job_id, own.array_task_id, os.environ["SLURM_ARRAY_JOB_ID"]

    jobs = executor("logs/%A/%a", mem_gb=1).map_array(Divide(), [1, 0, 2])
    array_ids = {job.get_info()["JobID"].partition("_")[0] for job in jobs}
    assert len(array_ids) == 1
    assert jobs[0].result() == (4, jobs[0].job_id, "0", *array_ids)
    with pytest.raises(FailedJobError, match="ZeroDivisionError"):
        jobs[1].result()
    assert jobs[2].result()[:3] == (2, jobs[2].job_id, "2")
    assert "dividing by 2" in jobs[2].stdout()
    assert "--array=1-3" in jobs[0].paths.submission_file.read_text()
    assert hpcdl_json("status", jobs[2].job_id)["attempts"] == 2


@pytest.mark.slurm
def test_the_torch_helper_joins_two_nodes(slurm):
    def add_ranks():
        import torch

        own = submitit.helpers.TorchDistributedEnvironment().export()
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.tensor(own.rank + 1))
        torch.distributed.destroy_process_group()
        return own.rank, total.item()

    assert executor(nodes=2, mem_gb=1).submit(add_ranks).results() == [(0, 3), (1, 3)]


@pytest.mark.slow
def test_the_torch_helper_keeps_to_the_granted_gpus():
    def export():
        before = os.environ["RANK"], os.environ["MASTER_ADDR"]
        submitit.helpers.TorchDistributedEnvironment().export().export()
        assert (os.environ["RANK"], os.environ["MASTER_ADDR"]) == before
        return os.environ["CUDA_VISIBLE_DEVICES"]

    granted = {"CUDA_VISIBLE_DEVICES": "5,7"}
    job = executor(scheduler="local", tasks_per_node=2, hpcdl_env=granted).submit(export)
    assert job.results() == ["5", "7"]


@pytest.mark.slow
def test_a_long_array_is_split_and_one_job_is_cancelled_alone(monkeypatch):
    def work(number):
        import time

        time.sleep(0 if number else 600)
        return number

    monkeypatch.setattr(sweep, "MAX_SWEEP_RUNS", 2)
    jobs = executor(scheduler="local").map_array(work, range(3))
    array_id = jobs[0].job_id.partition("_")[0]
    assert [job.job_id.startswith(array_id) for job in jobs] == [True, True, False]
    assert [job.result() for job in jobs[1:]] == [1, 2]
    jobs[0].cancel()
    jobs[0].wait()
    assert jobs[0].state == "CANCELLED"
    assert len(hpcdl_json("status", array_id)) == 2
