import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hpcdl.base.errors import InputError
from hpcdl.base.log import note, warn
from hpcdl.cli import options as o

if TYPE_CHECKING:
    from hpcdl.rank.environment import Position
    from hpcdl.runs.directory import RunDir
    from hpcdl.runs.request import Request


def command(
    solver: Annotated[str, Option(metavar="FILE", help="YAML or prototxt, or one in models/.")],
    ranks: o.Ranks = None,
    gpu: o.Gpu = None,
    cpu: o.Cpu = False,
    hostfile: o.Hostfile = None,
    weights: o.Weights = None,
    snapshot: o.Snapshot = None,
    run_dir: o.RunDirectory = None,
    name: o.Name = None,
    global_batch: o.GlobalBatch = None,
    engine: o.Engine = "auto",
    parallel: o.Parallel = "data",
    overrides: o.Overrides = None,
    keep: o.Keep = None,
    stage_data: o.StageData = False,
    time: o.Time = None,
    grace: o.Grace = None,
    stall_timeout: o.StallTimeout = None,
    dashboard: Annotated[bool, Option("--dashboard", help="Serve a live page meanwhile.")] = False,
) -> None:
    """Train in the foreground. Exits 75 if it stopped early with a snapshot.

    \b
    Example:
      hpcdl train --solver lenet_solver.yaml --ranks 2
    """
    flags = dict(locals())
    from hpcdl.cli.requests import request_from
    from hpcdl.rank.environment import launched_position

    request = request_from(flags)
    if position := launched_position():
        if hostfile or ranks not in (None, position.size - (parallel == "async")):
            raise InputError(
                "a launcher has already started the ranks. Drop --ranks and --hostfile."
            )
        if dashboard:
            raise InputError("under a launcher, drop --dashboard and run `hpcdl dashboard`.")
        sys.exit(_train_as_rank(request, position))
    _train(request, ranks, dashboard)


def _train(request: "Request", ranks: int | None, dashboard: bool) -> None:
    from hpcdl.api import foreground
    from hpcdl.cli.queued import preflight
    from hpcdl.cli.ranks import exit_unless_completed
    from hpcdl.launch import attempt
    from hpcdl.launch.node.gpus import count_gpus
    from hpcdl.queueing import training
    from hpcdl.queueing.submit import require_idle

    if not request.gpu and not request.cpu:
        wants_gpu = training.solver_mode(request) == "GPU"
        if wants_gpu and count_gpus():
            request.gpu = "all" if (ranks or 1) > 1 else "0"
        elif wants_gpu:
            warn("the solver says solver_mode: GPU, but this machine has none. Using the CPU.")
        request.cpu = request.gpu is None
    spec = foreground.spec_here(request, ranks=ranks)
    earlier = foreground.run_dir_for(request) if request.run_dir else None
    plan = training.plan_for(request, foreground.workers(request, spec), earlier)
    if spec.size > 1 or (earlier and earlier.exists()):  # else the one rank says the same, sooner
        preflight(plan, foreground.workers(request, spec))
    job = foreground.describe(request, spec)
    job.training = training.to_record(plan)
    run = earlier or foreground.run_dir_for(request)
    require_idle(run)
    note(f"Run directory: {run.path}")
    with ExitStack() as stack:
        if dashboard:
            from hpcdl.dashboard.server import beside

            stack.enter_context(beside(run))
        end = attempt.run_in_foreground(run, job, spec, "plain")
    exit_unless_completed(end, run, is_builtin=True)


def _train_as_rank(request: "Request", position: "Position") -> int:
    """Under torchrun, mpirun, horovodrun or srun, or as the command of one of our own jobs."""
    from hpcdl.api import under_launcher as foreign
    from hpcdl.rank import environment as rank
    from hpcdl.train.main import train_as_rank

    workers = position.size - (request.parallel == "async")
    with ExitStack() as stack:

        def open_run() -> "RunDir":
            return stack.enter_context(foreign.run_under_launcher(request, workers))

        gpus = 0 if request.cpu else position.local_size if request.gpu else None
        if indices := foreign.visible_devices(request):
            os.environ["CUDA_VISIBLE_DEVICES"] = indices
        engine = os.environ.get(rank.ENGINE, "auto") if request.engine == "auto" else request.engine
        return train_as_rank(open_run, engine=engine, gpus=gpus)
