"""`hpcdl time`: how long a training step takes, and which layers take it."""

import json
from typing import Annotated, Any

from typer import Option

from hpcdl.base.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError
from hpcdl.base.log import warn
from hpcdl.cli.measuring import Level, Model, SolverName, Stages, measure
from hpcdl.cli.options import (
    Engine,
    GlobalBatch,
    Gpu,
    Hostfile,
    Json,
    Overrides,
    Parallel,
    Ranks,
    Weights,
)
from hpcdl.cli.tables import print_columns


def command(
    model: Model = None,
    solver: SolverName = None,
    iterations: Annotated[int, Option(min=1, help="Steps to time, after 3 to warm up.")] = 50,
    batch_size: Annotated[int | None, Option(min=1, help="Per rank. Default: the net's.")] = None,
    global_batch: GlobalBatch = None,
    weights: Weights = None,
    gpu: Gpu = None,
    ranks: Ranks = None,
    hostfile: Hostfile = None,
    engine: Engine = "auto",
    parallel: Parallel = "data",
    overrides: Overrides = None,
    phase: Annotated[str, Option(metavar="TRAIN|TEST", help="The net's phase.")] = "TRAIN",
    stages: Stages = "",
    level: Level = None,
    tune: Annotated[
        bool, Option("--tune", help="Try ranks x threads, memory format and compilation.")
    ] = False,
    compare: Annotated[bool, Option("--compare", help="Time plain PyTorch, too.")] = False,
    as_json: Json = False,
) -> None:
    """Time a training step (forward, backward, exchange, update) and each layer. Needs no data.

    \b
    Example:
      hpcdl time --model alexnet --iterations 20
    """
    from hpcdl.bench import trials
    from hpcdl.bench.requests import Timing, plan_timing
    from hpcdl.config.caffe.net import NetState
    from hpcdl.rank.environment import launched_position

    if (tune or compare) and (hostfile or parallel == "async" or launched_position()):
        raise InputError(
            "--tune and --compare start synchronous ranks of their own on this node. "
            "Use them without --hostfile, --parallel async or another launcher."
        )
    request = plan_timing(
        model=model,
        solver=solver,
        overrides=overrides or (),
        phase=phase,
        state=NetState(level=level, stage=[stage for stage in stages.split(",") if stage]),
        iterations=iterations,
        batch_size=batch_size,
        global_batch=global_batch,
        parallel=parallel,
        weights=weights,
    )
    if parallel == "async":  # the server is one more rank, and needs torch's messages
        ranks, engine = (ranks or 1) + 1, "torch" if engine == "auto" else engine
    report = measure(request, ranks=ranks, gpu=gpu, hostfile=hostfile, engine=engine)

    def try_out(trial: Timing, count: int | None) -> dict[str, Any] | None:
        try:
            return measure(trial, ranks=count, gpu=gpu, hostfile=None, engine=engine)
        except SystemExit as end:
            if end.code not in (EXIT_FAILED, EXIT_BAD_INPUT):  # interrupted
                raise
            warn("that trial failed, and is left out.")
            return None

    if report and tune:
        report = trials.tune(request, ranks, report, try_out)
    if report and compare:
        report = trials.compare(request, report, gpu)
    if report and as_json:
        print(json.dumps(report))
    elif report:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    passes = ("forward_ms", "backward_ms")
    total = {key: sum(layer[key] for layer in report["layers"]) for key in passes}
    rows = [
        [layer["name"], *(f"{layer[key]:.3f}" for key in passes)]
        for layer in (*report["layers"], {"name": "all layers", **total})
    ]
    print_columns([["layer", "forward ms", "backward ms"], *rows], right=2)
    print(
        f"\nStep: {report['step_ms']:.2f} ms, {report['samples_per_second']:.1f} samples/s "
        f"(batch {report['global_batch']}; {report['device'].upper()}, "
        f"ranks x threads: {report['ranks']} x {report['threads']})"
    )
    if report["bytes_sent_per_step"]:
        print(
            f"Communication ({report['engine']}, {report['parallel']} parallel): a rank waits "
            f"{report['communication_ms']:.2f} ms and sends "
            f"{report['bytes_sent_per_step'] / 1e6:.2f} MB a step"
        )
    if "speedup" in report:
        print(
            f"Plain PyTorch: {report['plain_step_ms']:.2f} ms a step. "
            f"hpcdl is {report['speedup']:.2f} times as fast."
        )
    if "trials" in report:
        rows = [
            [t["flags"], f"{t['ranks']} x {t['threads']}", f"{t['samples_per_second']:.1f}"]
            for t in report["trials"]
        ]
        print()
        print_columns([["flags", "ranks x threads", "samples/s"], *rows], right=1)
        print(f"\nBest, for `hpcdl train` or `hpcdl time`: {report['best_flags']}")
