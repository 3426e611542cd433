"""`hpcdl scale`: how a net's speed grows with the nodes, measured and predicted."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hpcdl.base.errors import InputError
from hpcdl.cli import options as o
from hpcdl.cli.measuring import Model, SolverName

if TYPE_CHECKING:
    from hpcdl.runs.request import Request
    from hpcdl.studies.scaling import Study

_FOR_READING = ("study", "predict", "bandwidth", "latency", "min_efficiency", "wait", "as_json")
_FOR_QUEUE = (
    *("gpus", "gpu_type", "cpu", "cores", "mem", "ranks_per_node", "time", "queue", "project"),
    *("qos", "exclusive", "exclude", "directive", "module", "scheduler", "dry_run"),
)
_NOT_REQUESTED = ("nodes", "ranks", "solver", "overrides", "global_batch", "parallel")


def command(
    study: Annotated[str | None, Argument(help="An earlier study's folder, to collect.")] = None,
    model: Model = None,
    solver: SolverName = None,
    overrides: o.Overrides = None,
    nodes: Annotated[str | None, Option(metavar="1,2,4", help="Submit a job for each.")] = None,
    ranks: Annotated[str | None, Option(metavar="1,2,4", help="Run each now, here.")] = None,
    parallel: Annotated[
        str | None, Option(metavar="data,hybrid,model", help="Those to time. Default: data.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Per rank: weak scaling.")] = None,
    global_batch: Annotated[int | None, Option(min=1, help="In all: strong scaling.")] = None,
    iterations: Annotated[int | None, Option(min=1, help="Steps to time. Default: 20.")] = None,
    predict: Annotated[
        int | None, Option(min=1, max=100_000, metavar="N", help="Predict up to N nodes.")
    ] = None,
    bandwidth: Annotated[
        str | None, Option(metavar="10Gbit", help="A node's link. Default: measured.")
    ] = None,
    latency: Annotated[str | None, Option(metavar="50us", help="Default: measured.")] = None,
    min_efficiency: Annotated[
        float, Option(min=0, max=1, help="The least that is worth recommending.")
    ] = 0.7,
    engine: Annotated[str | None, Option(metavar="auto|horovod|torch")] = None,
    gpu: o.Gpu = None,
    hostfile: o.Hostfile = None,
    gpus: o.Gpus = None,
    gpu_type: o.GpuType = None,
    cpu: o.Cpu = False,
    cores: o.Cores = None,
    mem: o.Mem = None,
    ranks_per_node: o.RanksPerNode = None,
    time: Annotated[str | None, Option(metavar="15m", help="Each job's walltime.")] = None,
    queue: o.Queue = None,
    project: o.Project = None,
    qos: o.Qos = None,
    exclusive: o.Exclusive = False,
    exclude: o.Exclude = None,
    directive: o.Directives = None,
    module: o.Modules = None,
    env: o.Env = None,
    scheduler: o.SchedulerName = None,
    site: o.SiteName = None,
    name: o.Name = None,
    run_dir: Annotated[str | None, Option(metavar="DIR", help="The study's folder.")] = None,
    wait: o.Wait = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the scripts only.")] = False,
    as_json: o.Json = False,
) -> None:
    """Time a net on more and more nodes, or predict how far it will scale. Needs no data.

    \b
    Example:
      hpcdl scale --model alexnet --nodes 1,2,4,8 --parallel data,hybrid --wait
      hpcdl scale --model alexnet --predict 64 --bandwidth 10Gbit --latency 50us
    """
    flags = {
        key: value for key, value in locals().items() if value is not None and value is not False
    }
    from hpcdl.studies import scaling
    from hpcdl.studies.predict_link import choose_link

    choose_link(None, bandwidth, latency)  # a mistake in them must not wait for the queue
    if study:
        _refuse(flags, [key for key in flags if key not in _FOR_READING], "is for a new study")
        folder, plan = scaling.read_study(study)
        plan.predict = predict or plan.predict
        plan.bandwidth, plan.latency = bandwidth or plan.bandwidth, latency or plan.latency
        _check_prediction(plan, flags)
    else:
        plan, request = _plan(flags)
        if dry_run:
            print("\n".join(scaling.scripts(plan, request)), end="")
            return
        folder = (scaling.submit_study if nodes else scaling.run_study)(plan, request)

    from hpcdl.cli.scale_results import collect

    collect(folder, plan, wait=wait, min_efficiency=min_efficiency, as_json=as_json)


def _refuse(flags: dict[str, Any], names: "list[str] | tuple[str, ...]", reason: str) -> None:
    for name in (name for name in names if name in flags):
        flag = name.replace("overrides", "set").replace("_", "-")
        raise InputError(f"--{flag} {reason}. Leave it out.")


def _check_prediction(study: "Study", flags: dict[str, Any]) -> None:
    if not study.predict:
        _refuse(flags, ["bandwidth", "latency"], "is for --predict")
    elif study.predict < (smallest := study.points[0].count):
        raise InputError(f"--predict must be at least {smallest}, the smallest size timed.")


def _plan(flags: dict[str, Any]) -> "tuple[Study, Request]":
    from hpcdl.bench.requests import plan_timing
    from hpcdl.cli.requests import request_from
    from hpcdl.config.caffe.net import NetState
    from hpcdl.studies import scaling

    if "nodes" in flags:
        _refuse(flags, ["ranks", "hostfile"], "runs ranks here, but --nodes submits jobs")
    elif "ranks" in flags or "predict" in flags:
        _refuse(flags, [name for name in _FOR_QUEUE if name != "cpu"], "is for jobs, with --nodes")
        flags = {"cpu": "gpu" not in flags} | flags
    else:
        raise InputError(
            "give --nodes 1,2,4 to submit jobs, --ranks 1,2 to run here, or --predict."
        )
    sizes = "nodes" if "nodes" in flags else "ranks"
    counts = scaling.parse_counts(flags.get(sizes, "1"), f"--{sizes}")
    strategies = scaling.parse_strategies(flags.get("parallel", "data"))
    given: dict[str, Any] = {"iterations": flags.get("iterations", 20)}
    given |= {key: flags.get(key) for key in ("model", "solver", "batch_size", "global_batch")}
    overrides = flags.get("overrides", [])
    timing = plan_timing(
        **given, overrides=overrides, phase="TRAIN", state=NetState(), parallel="data", weights=None
    )
    name = f"scale-{Path(given['model'] or given['solver'] or '').stem}"
    request = request_from({"name": name} | {k: flags[k] for k in flags.keys() - _NOT_REQUESTED})
    ranks_each = scaling.ranks_per_node(request) if "nodes" in flags else 1
    if (timing.global_batch or sys.maxsize) < (most := counts[-1] * ranks_each):
        raise InputError(f"--global-batch must be at least {most}: a sample for each rank.")
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in given.items() if value]
    study = scaling.Study(
        unit="rank" if "ranks" in flags else "node",
        points=scaling.plan_points(counts, strategies, ranks_each),
        arguments=[*arguments, *(f"--set={override}" for override in overrides)],
        timing=timing,
        **{key: flags.get(key) for key in ("predict", "bandwidth", "latency")},
    )
    _check_prediction(study, flags)
    from hpcdl.studies.predict_net import Anatomy

    Anatomy(timing)
    return study, request
