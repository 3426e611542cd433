"""What the supervisor adds to a rank's environment. See schedulers/variables.py for the rest."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from hpcdl.launch.context import Context
from hpcdl.launch.placement import Node
from hpcdl.rank import environment as rank_variables
from hpcdl.rank.importing import STAGED
from hpcdl.runs.leases import lease_file
from hpcdl.schedulers import variables as reach
from hpcdl.schedulers.variables import KMP_AFFINITY as KMP_AFFINITY

PACKAGE = Path(rank_variables.__file__).parents[1]
SITE = PACKAGE / "rank" / "site"

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "WANDB_MODE": "offline",
}


def job_variables(context: Context) -> dict[str, str]:
    job, part, run_dir, attempt = context.job, context.slice, context.run.path, context.attempt
    variables = {
        rank_variables.RUN_DIR: str(run_dir),
        rank_variables.ATTEMPT: str(attempt),
        rank_variables.ENGINE: job.engine,
        "HPCDL_JOB_NAME": job.name,
        "WORLD_SIZE": str(part.size),
        "ROLE_WORLD_SIZE": str(part.size),
        "GROUP_WORLD_SIZE": str(len(part.nodes)),
        "ROLE_NAME": "default",
        # Lightning starts ranks of its own unless it sees these.
        "TORCHELASTIC_RUN_ID": run_dir.name,
        "TORCHELASTIC_RESTART_COUNT": str(attempt - 1),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",  # stacks on a crash, and on the stall timeout's SIGABRT
    }
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if not job.site.internet:
        defaults |= _OFFLINE
    has_no_gpu = not (part.scheduler.has_queue or any(node.gpus for node in part.nodes))
    if (
        part.hide_gpus or has_no_gpu
    ) and part.size > 1:  # else accelerate leaves each rank in a world of one
        defaults["ACCELERATE_USE_CPU"] = "true"
    if job.request.requeue and not job.is_packer:  # whose runs inherit all that it is given
        variables[rank_variables.REQUEUE] = "1"
    if job.is_trial:
        variables["HPCDL_TRIAL"] = "1"
    if job.staged:
        variables[STAGED] = "\n".join(path for pair in job.staged.items() for path in pair)
    if job.is_builtin and not job.is_packer:
        defaults |= _tuning()
        variables |= reach.for_own_ranks(part.environment)
    variables |= {name: part.environment.get(name, value) for name, value in defaults.items()}
    first = "" if context.clock.deadline is None else str(int(context.clock.deadline))
    variables |= {rank_variables.DEADLINE: first} if first else {}
    variables[rank_variables.DEADLINE_FILE] = f"{first}:{lease_file(context.run, attempt)}"
    if context.grace_seconds is not None:
        variables[rank_variables.GRACE] = f"{context.grace_seconds:g}"
    return variables


def rank_variables_of(
    node: Node, group: int, rank: int, threads: int, base: Mapping[str, str]
) -> dict[str, str]:
    # The job script states the threads it expects; the cores really granted are the ceiling.
    stated = base.get("OMP_NUM_THREADS", "")
    if stated.isdigit() and int(stated):
        threads = min(threads, int(stated))
    return {
        "RANK": str(rank),
        "ROLE_RANK": str(rank),
        "LOCAL_RANK": str(rank - node.ranks.start),
        "LOCAL_WORLD_SIZE": str(len(node.ranks)),
        "GROUP_RANK": str(group),
        "NODE_RANK": str(group),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),  # torch prefers it to OMP_NUM_THREADS
    }


def with_site(python_path: str) -> str:
    """With the folder first whose sitecustomize.py every Python of a rank runs."""
    others = (folder for folder in python_path.split(os.pathsep) if folder != str(SITE))
    return os.pathsep.join([str(SITE), *(others if python_path else ())])


def intel_openmp() -> Path | None:
    library = Path(sys.prefix) / "lib" / "libiomp5.so"
    return library if library.exists() else None


def _tuning() -> dict[str, str]:
    # A step frees and asks again for the same large blocks: keep their pages mapped.
    tuning = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    if library := intel_openmp():  # libgomp ignores KMP_AFFINITY
        tuning |= {"LD_PRELOAD": str(library), "KMP_AFFINITY": KMP_AFFINITY}
    return tuning
