"""`submitit.AutoExecutor(folder, cluster="hpcdl")`: submitit's programs on hpcdl's schedulers.

Each submission is an hpcdl run beside submitit's own files. Its submitit job id is the run's
name, which unlike the scheduler's id is known beforehand and outlives a change of job.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any, ClassVar

from submitit.core import core, job_environment, utils

from hpcdl.base.errors import EXIT_CONTINUE
from hpcdl.runs.directory import RunDir

# submitit imports this module in every program that uses it, so hpcdl's own are imported late.
_JOB_ID = "HPCDL_SUBMITIT_JOB"
_GENERIC = {
    "name",
    "timeout_min",
    "mem_gb",
    "nodes",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "stderr_to_stdout",
}
_NOT_FOR_FUNCTIONS = {
    "command",
    "solver",
    "run_dir",
    "sweep",
    "requeue",
    "signal",
    "ranks",
    "stage_data",
}


def _run_of(paths: utils.JobPaths) -> RunDir:
    return RunDir(paths.folder / f"{paths.job_id}_run")


class HpcdlWatcher(core.InfoWatcher):
    def __init__(self) -> None:
        super().__init__()
        self.runs: dict[str, RunDir] = {}

    def update(self) -> None:
        from hpcdl.monitor.status import statuses

        job_ids = sorted(self._registered - self._finished)
        self._num_calls += 1
        self._last_status_check = time.time()
        for job_id, status in zip(job_ids, statuses([self.runs[i] for i in job_ids]), strict=True):
            is_gone = status.state == "unknown" and not status.query_error
            self._info_dict[job_id] = {
                "State": "FAILED" if is_gone else status.state.upper(),
                "JobID": status.job_id or "",
                "Run": str(status.run.path),
            }
            if status.is_recorded:
                self._finished.add(job_id)

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode).get("State", "UNKNOWN")


class HpcdlJob(core.Job[core.R]):
    watcher: HpcdlWatcher = HpcdlWatcher()

    def _register_in_watcher(self) -> None:
        self.watcher.runs[self.job_id] = _run_of(self.paths)
        super()._register_in_watcher()

    def cancel(self, check: bool = True) -> None:
        from hpcdl.queueing.cancel import cancel

        cancel([_run_of(self.paths)])


class HpcdlExecutor(core.Executor):
    """Parameters are submitit's generic ones, and the fields of `hpcdl.Request` as `hpcdl_*`."""

    job_class = HpcdlJob

    def __init__(
        self,
        folder: str | Path,
        scheduler: str | None = None,
        site: str | None = None,
        max_num_timeout: int = 3,
    ) -> None:
        super().__init__(folder, {"scheduler": scheduler, "site": site})
        self.max_num_timeout = max_num_timeout

    @classmethod
    def affinity(cls) -> int:
        return -1  # only when asked for: installing hpcdl must not move anyone's jobs

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        from hpcdl.runs.request import Request

        return _GENERIC | set(Request.__struct_fields__) - _NOT_FOR_FUNCTIONS

    def _internal_process_submissions(
        self, delayed_submissions: list[utils.DelayedSubmission]
    ) -> list[core.Job[Any]]:
        return [self._submit_one(delayed) for delayed in delayed_submissions]

    def _submit_one(self, delayed: utils.DelayedSubmission) -> core.Job[Any]:
        from hpcdl.queueing.submit import submit
        from hpcdl.runs.request import Request

        given = self.parameters
        job_id = f"{int(time.time())}{int.from_bytes(os.urandom(4), 'big') % 10**6:06d}"
        paths = utils.JobPaths(self.folder, job_id=job_id)
        tasks, minutes = given.get("tasks_per_node", 1), given.get("timeout_min", 5)
        fields = {
            "name": job_id,
            "time": f"{minutes}m",
            "gpus": given.get("gpus_per_node"),
            "ranks_per_node": tasks,
            "cores": given["cpus_per_task"] * tasks if "cpus_per_task" in given else None,
            "mem": f"{given['mem_gb']}G" if given.get("mem_gb") else None,
            "engine": "torch",
        } | {key: value for key, value in given.items() if key in Request.__struct_fields__}
        fields["env"] = fields.get("env", {}) | {_JOB_ID: job_id, "SUBMITIT_EXECUTOR": self.name()}
        merged = "merged" if given.get("stderr_to_stdout") else "apart"
        request = Request(
            command=[sys.executable, "-m", __name__, str(self.folder), merged],
            run_dir=str(_run_of(paths).path),
            requeue=True,
            signal=HpcdlJobEnvironment.USR_SIG,
            **fields,
        )
        paths.folder.mkdir(parents=True, exist_ok=True)
        delayed.set_timeout(minutes, self.max_num_timeout)
        delayed.dump(paths.submitted_pickle)
        submit(request)
        paths.submission_file.symlink_to(_run_of(paths).script)
        return HpcdlJob(self.folder, job_id, range(request.nodes * (request.ranks_per_node or 1)))


class HpcdlJobEnvironment(job_environment.JobEnvironment):
    _env: ClassVar[dict[str, str]] = {
        "job_id": _JOB_ID,
        "num_tasks": "WORLD_SIZE",
        "num_nodes": "GROUP_WORLD_SIZE",
        "node": "GROUP_RANK",
        "global_rank": "RANK",
        "local_rank": "LOCAL_RANK",
    }

    @property
    def hostnames(self) -> list[str]:
        hostfile = _run_of(self.paths).hostfile(self.num_tasks)
        return list(dict.fromkeys(hostfile.read_text().split()))

    def _requeue(self, countdown: int) -> None:
        sys.exit(EXIT_CONTINUE)


def run_task(folder: str, streams: str) -> None:
    """Runs in each rank. submitit reads the logs from files of its own naming."""
    from submitit.core.submission import process_job

    paths = utils.JobPaths(folder, os.environ[_JOB_ID], int(os.environ["RANK"]))
    for descriptor, path in (
        (1, paths.stdout),
        (2, paths.stdout if streams == "merged" else paths.stderr),
    ):
        with path.open("ab") as log:
            os.dup2(log.fileno(), descriptor)
    process_job(folder)


if __name__ == "__main__":
    run_task(*sys.argv[1:])
