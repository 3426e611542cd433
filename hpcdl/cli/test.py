"""`hpcdl test`: score weights on a net's test data."""

import json
from typing import Annotated

from typer import Option

from hpcdl.cli.measuring import Level, Model, SolverName, Stages, measure
from hpcdl.cli.options import Engine, Gpu, Hostfile, Json, Overrides, Ranks, Weights
from hpcdl.cli.tables import print_columns


def command(
    solver: SolverName = None,
    model: Model = None,
    weights: Weights = None,
    iterations: Annotated[
        int | None,
        Option(min=1, help="Batches to test. Default: test_iter, else each sample once."),
    ] = None,
    gpu: Gpu = None,
    ranks: Ranks = None,
    hostfile: Hostfile = None,
    engine: Engine = "auto",
    overrides: Overrides = None,
    stages: Stages = "",
    level: Level = None,
    as_json: Json = False,
) -> None:
    """Give the accuracy and loss of trained weights, or of a snapshot, on the test data.

    \b
    Example:
      hpcdl test --solver lenet_solver.yaml --weights RUN/model.safetensors
    """
    from hpcdl.bench.requests import plan_scoring
    from hpcdl.config.caffe.net import NetState

    request = plan_scoring(
        model=model,
        solver=solver,
        overrides=overrides or (),
        state=NetState(level=level, stage=[stage for stage in stages.split(",") if stage]),
        iterations=iterations,
        weights=weights,
    )
    result = measure(request, ranks=ranks, gpu=gpu, hostfile=hostfile, engine=engine)
    if result and as_json:
        print(json.dumps(result))
    elif result:
        for number, outputs in enumerate(result.get("tests", [result])):
            if "tests" in result:
                print(f"Test net {number}")
            print_columns([[name, _shown(value)] for name, value in outputs.items()])


def _shown(value: float | list[float] | None) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return "nan" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"
