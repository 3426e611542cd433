from typing import Annotated

from typer import Option

from hpcdl.cli import options as o


def command(
    command: o.Command = None,
    solver: Annotated[str | None, Option(metavar="FILE", help="Train with this solver.")] = None,
    nodes: Annotated[int, Option(help="Nodes; the other amounts are for each.")] = 1,
    gpus: o.Gpus = None,
    gpu_type: o.GpuType = None,
    gpu: o.Gpu = None,
    cpu: o.Cpu = False,
    cores: o.Cores = None,
    mem: o.Mem = None,
    ranks_per_node: o.RanksPerNode = None,
    ranks: o.Ranks = None,
    hostfile: o.Hostfile = None,
    time: o.Time = None,
    queue: o.Queue = None,
    project: o.Project = None,
    qos: o.Qos = None,
    priority: Annotated[int | None, Option(help="Among your own jobs; higher is sooner.")] = None,
    exclusive: o.Exclusive = False,
    exclude: o.Exclude = None,
    mail: Annotated[str | None, Option(metavar="ADDRESS", help="Told of the job's end.")] = None,
    directive: o.Directives = None,
    template: Annotated[str | None, Option(metavar="FILE", help="Your own template.")] = None,
    name: o.Name = None,
    scheduler: o.SchedulerName = None,
    site: o.SiteName = None,
    run_dir: o.RunDirectory = None,
    module: o.Modules = None,
    conda: Annotated[str | None, Option(metavar="ENV", help="To `conda activate`.")] = None,
    venv: Annotated[str | None, Option(metavar="DIR", help="A virtual environment.")] = None,
    container: o.Container = None,
    archive: o.Archive = None,
    env: o.Env = None,
    before: o.Before = None,
    stage: Annotated[
        list[str] | None, Option(metavar="PATH", help="Freeze this code now; repeatable.")
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="A run for each value; repeatable.")
    ] = None,
    throttle: Annotated[int | None, Option(help="Runs of a sweep at a time.")] = None,
    after: Annotated[
        list[str] | None, Option(metavar="RUN", help="Start only once this has completed.")
    ] = None,
    engine: o.Engine = "auto",
    overrides: o.Overrides = None,
    weights: o.Weights = None,
    snapshot: o.Snapshot = None,
    global_batch: o.GlobalBatch = None,
    parallel: o.Parallel = "data",
    keep: o.Keep = None,
    stage_data: o.StageData = False,
    requeue: o.Requeue = False,
    signal: o.Signal = None,
    grace: o.Grace = None,
    max_attempts: Annotated[int, Option(help="How often a job may outlive its walltime.")] = 50,
    retries: Annotated[int, Option(help="Restarts after a node failure.")] = 0,
    stall_timeout: o.StallTimeout = None,
    wait: o.Wait = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the script; write nothing.")] = False,
    as_json: o.Json = False,
) -> None:
    """Queue a training job, or any command, on the cluster.

    \b
    Example:
      hpcdl submit --gpus 4 --solver lenet_solver.yaml
      hpcdl submit --nodes 2 --gpus 4 --time 2h -- python train.py --epochs 90
    """
    flags = dict(locals())
    from hpcdl.cli.queued import preflight, report_queued
    from hpcdl.cli.requests import request_from
    from hpcdl.queueing import submit

    request = request_from(flags)
    if dry_run:
        print(submit.dry_run(request), end="")
    else:
        report_queued(*submit.submit(request, preflight), wait=wait, as_json=as_json)
