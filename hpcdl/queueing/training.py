"""The trainer's plan for a request, and for a run that is being continued."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.runs.directory import RunDir
from hpcdl.runs.request import Request
from hpcdl.runs.snapshots import listing

if TYPE_CHECKING:
    from hpcdl.config.plan import TrainingPlan

# The checks that need torch belong to the other half; the caller hands them in.
Preflight = Callable[["TrainingPlan", int], None]

# Solver keys that may change without making it another experiment.
_SCHEDULE_KEYS = {"max_iter", "epochs", "display", "snapshot", "test_interval", "solver_mode"}


def plan_for(
    request: Request, ranks: int, run: RunDir | None = None, *, quiet: bool = False
) -> "TrainingPlan":
    """If `run` has trained before, the plan keeps its global batch."""
    from hpcdl.config.training import plan_training

    earlier = run.record().get("training") if run and run.exists() and listing(run) else None
    plan = plan_training(
        request.solver or "",
        overrides=request.overrides,
        weights=request.weights,
        snapshot=request.snapshot,
        global_batch=request.global_batch or (earlier["global_batch"] if earlier else None),
        parallel=request.parallel,
        keep=request.keep,
        ranks=ranks,
    )
    if not quiet:
        for warning in plan.warnings:
            warn(warning)
    if run and earlier:
        _check_same_experiment(run, to_record(from_record(earlier)), to_record(plan))
    return plan


def solver_mode(request: Request) -> str | None:
    from hpcdl.config.lookup import find_solver
    from hpcdl.config.solver_files import read_solver

    return read_solver(find_solver(request.solver or ""), request.overrides).solver.solver_mode


def to_record(plan: "TrainingPlan") -> dict[str, Any]:
    return dict(msgspec.to_builtins(plan))


def from_record(record: dict[str, Any]) -> "TrainingPlan":
    from hpcdl.config.plan import TrainingPlan

    return msgspec.convert(record, TrainingPlan)


def _check_same_experiment(run: RunDir, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    if earlier["train"]["net"].get("text") != now["train"]["net"].get("text"):
        raise InputError(f"{run.path} holds a run of another net. Choose another --run-dir.")
    before, after = earlier["solver"], now["solver"]
    keys = (before.keys() | after.keys()) - _SCHEDULE_KEYS
    if not (changed := ", ".join(sorted(key for key in keys if before.get(key) != after.get(key)))):
        return
    if (run.result() or {}).get("state") == "completed":
        raise InputError(
            f"{run.path} holds a finished run with another {changed}. Choose another --run-dir."
        )
    warn(f"continuing the run in {run.path} with another {changed}.")
