"""hpcdl features: write a net's blobs for every sample of a data set."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hpcdl.base.errors import InputError, suggest
from hpcdl.cli import options as o

if TYPE_CHECKING:
    from hpcdl.config.plan import NetPlan

FORMATS = ("json", "parquet")


def command(
    blobs: Annotated[str, Option(metavar="fc7,fc8", help="The blobs to write.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="A path or a URL.")],
    weights: Annotated[str, Option(metavar="FILE", help="A .safetensors or .caffemodel.")],
    solver: Annotated[str | None, Option(metavar="FILE", help="Use its test net and data.")] = None,
    model: Annotated[str | None, Option(metavar="FILE", help="A net, in its TEST phase.")] = None,
    data: Annotated[
        str | None, Option(metavar="NAME|PATH", help="Other data than the net's or solver's.")
    ] = None,
    file_format: Annotated[
        str | None, Option("--format", metavar="json|parquet", help="Default: by --output's name.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Per rank.")] = None,
    overrides: o.Overrides = None,
    ranks: o.Ranks = None,
    gpu: o.Gpu = None,
    hostfile: o.Hostfile = None,
    engine: o.Engine = "auto",
) -> None:
    """Write blobs as JSON lines or Parquet: a row a sample, with its id and label.

    \b
    Example:
      hpcdl features --solver lenet_solver.yaml --weights run/model.safetensors \\
          --blobs ip1,ip2 --output features.parquet
    """
    from hpcdl.config.training import find_weights
    from hpcdl.rank.environment import launched_position

    file_format = file_format or ("parquet" if output.endswith(".parquet") else "json")
    if file_format not in FORMATS:
        raise InputError(f"--format cannot be '{file_format}'. {suggest(file_format, FORMATS)}")
    plan = _plan(solver, model, data, batch_size, overrides or [])
    names, weight_files = _blob_names(blobs, plan), find_weights(weights)
    target = _target(output, weight_files)
    position = launched_position()
    if position is None and ((ranks or 1) > 1 or gpu or hostfile):
        from hpcdl.cli.ranks import start_ranks

        flags = {"blobs": blobs, "output": target, "weights": weights, "format": file_format}
        optional = {"solver": solver, "model": model, "data": data, "batch-size": batch_size}
        words = [f"--{flag}={value}" for flag, value in (flags | optional).items() if value]
        words += [f"--set={override}" for override in overrides or []]
        start_ranks(
            [sys.executable, "-m", "hpcdl", "features", *words],
            ranks=ranks,
            gpu=gpu,
            hostfile=hostfile,
            engine=engine,
        )
        return
    if position and (hostfile or ranks not in (None, position.size)):
        raise InputError("a launcher has already started the ranks. Drop --ranks and --hostfile.")
    from hpcdl.engines.join import granted_gpus, joined
    from hpcdl.features.extraction import Extractor

    gpus = granted_gpus() or (position.local_size if position and gpu else 0)
    with joined(engine, gpus) as opened:
        Extractor(plan, weight_files, names, opened).write(target, file_format)


def _plan(
    solver: str | None,
    model: str | None,
    data: str | None,
    batch_size: int | None,
    overrides: list[str],
) -> "NetPlan":
    from msgspec.structs import replace

    from hpcdl.config.datasets import check_source, named_data, with_data
    from hpcdl.config.training import plan_model, plan_test

    if solver and not model:
        plan = plan_test(solver, overrides=overrides, check_data=not data)[0]
    elif model and not solver and not overrides:
        plan = plan_model(model, check_data=not data)
    else:
        raise InputError("give either --solver, with any --set, or --model.")
    sources = [replace(source, batch_size=batch_size or plan.batch_size) for source in plan.data]
    if data:
        if len(sources) != 1:
            raise InputError(f"--data needs a net with one data layer, not {len(sources)}.")
        sources = [with_data(sources[0], named_data(data, sources[0])) or sources[0]]
        check_source(sources[0])
    return replace(plan, data=sources)


def _blob_names(blobs: str, plan: "NetPlan") -> list[str]:
    from hpcdl.config.caffe.net import describe

    names = [name.strip() for name in blobs.split(",") if name.strip()]
    if not names:
        raise InputError("--blobs is empty. Name some; `hpcdl inspect` lists them.")
    if not plan.net.factory:
        tops = {top for layer in describe(plan.net).layers for top in layer.tops} | {"label"}
        for name in (name for name in names if name not in tops):
            raise InputError(f"--blobs: the net has no blob '{name}'. {suggest(name, tops)}")
    return names


def _target(output: str, weight_files: list[str]) -> str:
    from hpcdl.config import urls

    target = urls.resolve(output)
    if os.path.isdir(target) or target in weight_files:
        raise InputError(f"--output {target} is a folder or the weights. Name a file to write.")
    return target
