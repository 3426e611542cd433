"""The variables that a rank starts with."""

import os
import sys
from pathlib import Path

from hpcdl.launch.spec import LaunchSpec, Node
from hpcdl.rank import environment as rank_variables

# These describe one node or one task, so the first node's values must not reach the others.
_NODE_LOCAL = (
    *("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "SGE_HGR_"),
    *("HOSTNAME", "TMPDIR", "SGE_JOB_SPOOL_DIR", "SLURM_", "SLURMD_", "PBS_NODENUM"),
    *("OMPI_", "PMIX_", "PMI_", "JSM_", "SSH_"),
)
# With libgomp these leave the main thread, and every loader worker it forks, on one core.
NARROWING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY")

KMP_AFFINITY = "granularity=fine,compact,1,0"


def shared_environment() -> dict[str, str]:
    """What every node takes from the supervisor: the job's set-up ran only there."""
    return {name: text for name, text in os.environ.items() if not name.startswith(_NODE_LOCAL)}


def job_variables(spec: LaunchSpec, *, run_dir: Path, attempt: int) -> dict[str, str]:
    variables = {
        rank_variables.RUN_DIR: str(run_dir),
        rank_variables.ATTEMPT: str(attempt),
        rank_variables.ENGINE: spec.engine,
        "WORLD_SIZE": str(spec.size),
        "ROLE_WORLD_SIZE": str(spec.size),
        "GROUP_WORLD_SIZE": str(len(spec.nodes)),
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
    if spec.is_builtin:
        defaults |= _tuning()
    variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    if spec.deadline is not None:
        variables[rank_variables.DEADLINE] = str(int(spec.deadline))
    if spec.grace_seconds is not None:
        variables[rank_variables.GRACE] = f"{spec.grace_seconds:g}"
    return variables


def rank_variables_of(node: Node, group: int, rank: int, threads: int) -> dict[str, str]:
    # The job script states the threads it expects; the cores really granted are the ceiling.
    stated = os.environ.get("OMP_NUM_THREADS", "")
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


def intel_openmp() -> Path | None:
    library = Path(sys.prefix) / "lib" / "libiomp5.so"
    return library if library.exists() else None


def _tuning() -> dict[str, str]:
    # A step frees and asks again for the same large blocks: keep their pages mapped.
    tuning = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    if library := intel_openmp():  # libgomp ignores KMP_AFFINITY
        tuning |= {"LD_PRELOAD": str(library), "KMP_AFFINITY": KMP_AFFINITY}
    return tuning
