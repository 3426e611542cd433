"""Keeping a run directory for a trainer whose ranks another launcher started."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from hpcdl.api import foreground
from hpcdl.base.errors import InputError
from hpcdl.launch.attempt import open_foreground_run
from hpcdl.launch.node.gpus import granted_gpus
from hpcdl.queueing.prepare import default_name
from hpcdl.queueing.resources import Resources
from hpcdl.queueing.training import plan_for, to_record
from hpcdl.rank import environment as rank
from hpcdl.runs import leases
from hpcdl.runs.attempts import AttemptEnd, record_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import TRAINER, Job, read_job, write_job
from hpcdl.runs.request import Request, parse_gpu_indices


@contextmanager
def run_under_launcher(request: Request, workers: int) -> Iterator[RunDir]:
    """On rank 0: does what the supervisor would, which is to hold the lease and record the end."""
    supervised = os.environ.get(rank.RUN_DIR)
    if supervised and Path(request.run_dir or supervised).resolve() == Path(supervised):
        run = RunDir(Path(supervised))  # `submit -- hpcdl train`: that run is ours already
        write_job(run, replace(read_job(run), training=to_record(plan_for(request, workers, run))))
        yield run
        return

    earlier = foreground.run_dir_for(request) if request.run_dir else None
    job = Job(
        name=request.name or default_name(request),
        command=[sys.executable, *TRAINER],
        cwd=str(Path.cwd()),
        engine="torch" if request.engine == "auto" else request.engine,
        request=replace(request, ranks_per_node=workers),
        site=foreground.site_here(replace(request, scheduler="local")),
        resources=Resources(ranks_per_node=workers),
        training=to_record(plan_for(request, workers, earlier)),
    )
    run = earlier or foreground.run_dir_for(request)
    lease, done = open_foreground_run(run, job), threading.Event()
    os.environ[rank.ATTEMPT] = str(lease.attempt)
    run.result_file.unlink(missing_ok=True)

    def renew() -> None:
        while not done.wait(leases.RENEW_SECONDS):
            leases.renew(run, lease)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield run
    finally:
        done.set()
        record_end(run, _end_by_result(run, lease))


def visible_devices(request: Request) -> str | None:
    """CUDA_VISIBLE_DEVICES for --gpu's indices, which count among those granted."""
    if (indices := parse_gpu_indices(request.gpu)) is None:
        return None
    if (granted := granted_gpus()) is None:
        return ",".join(map(str, indices))
    if max(indices) >= len(granted):
        raise InputError(f"--gpu {request.gpu}: only {len(granted)} GPU(s) were granted.")
    return ",".join(granted[index] for index in indices)


def _end_by_result(run: RunDir, lease: leases.Lease) -> AttemptEnd:
    state = (run.result() or {}).get("state")
    if state == "completed":
        return AttemptEnd(state="completed", cause="completed", attempt=lease.attempt)
    if state == "stopped":
        return AttemptEnd(state="timeout", cause="stopped", attempt=lease.attempt, resumable=True)
    return AttemptEnd(
        state="failed",
        cause="rank_failed",
        attempt=lease.attempt,
        rank=0,
        host=lease.host,
        exit_code=1,
    )
