"""Everything a training needs, checked and frozen before the job is queued."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpcdl.config import urls
from hpcdl.config.catalog import find_model, find_solver
from hpcdl.config.datasets import DataSource, Transform, check_source, with_data
from hpcdl.config.layer_types import LOSS_TYPES, is_python_name
from hpcdl.config.net import NetSource, NetState, Phase, describe, read_net
from hpcdl.config.net_inputs import data_source
from hpcdl.config.solver import NET_KEYS, Solver
from hpcdl.config.solver_file import SolverFile, read_solver
from hpcdl.errors import InputError, suggest, warn

__all__ = [
    "NetPlan",
    "TrainingPlan",
    "find_model",
    "find_solver",
    "model_source",
    "plan_net",
    "plan_nets",
    "plan_training",
]

STRATEGIES = ("data", "model", "hybrid", "async")
MODULE_BATCH_SIZE = 64


class NetPlan(msgspec.Struct, kw_only=True):
    source: NetSource
    feeds: list[DataSource]  # one for each data layer
    iterations: int | None = None  # a test net's test_iter; None: the whole set, each sample once

    @property
    def batch_size(self) -> int:
        return self.feeds[0].batch_size


class TrainingPlan(msgspec.Struct, kw_only=True):
    """Stored in run.json, so a new field needs a default. Its paths are absolute, or URLs."""

    solver_path: str
    solver: Solver
    train: NetPlan
    tests: list[NetPlan] = []
    global_batch: int  # over all ranks, in one pass: an update sees iter_size times as many
    seed: int = 0
    weights: list[str] = []  # loaded in order, unless there is a snapshot to continue
    snapshot: str | None = None
    parallel: str = "data"
    keep: int | None = None


def plan_training(
    solver: str,
    *,
    overrides: Sequence[str] = (),
    weights: str | None = None,
    snapshot: str | None = None,
    global_batch: int | None = None,
    parallel: str = "data",
    keep: int | None = None,
    ranks: int = 1,
) -> TrainingPlan:
    """Make every check that needs no torch, and print the warnings."""
    if parallel not in STRATEGIES:
        raise InputError(f"--parallel cannot be '{parallel}'. {suggest(parallel, STRATEGIES)}")
    if weights and snapshot:
        raise InputError("give --snapshot to continue a run or --weights to fine-tune, not both.")
    if keep is not None and keep < 1:
        raise InputError(f"--keep {keep} would leave no snapshot. Give 1 or more.")
    if global_batch is not None and global_batch < (1 if parallel == "model" else ranks):
        raise InputError(f"--global-batch {global_batch} leaves a rank idle. Give {ranks} or more.")
    file = read_solver(find_solver(solver), overrides)
    values = file.solver
    train, tests = plan_nets(file)
    _check_trainable(train)
    for net in (train, *tests):
        _check_feeds(net)
    listed = [name.strip() for item in values.weights for name in item.split(",")]
    paths = (
        [_existing(name, "--weights") for name in weights.split(",")]
        if weights
        else [_existing(name, file.document.place("weights"), file.path.parent) for name in listed]
    )
    if values.snapshot_prefix:
        values = replace(values, snapshot_prefix=_snapshot_prefix(file))
    plan = TrainingPlan(
        solver_path=str(file.path),
        solver=values,
        train=train,
        tests=tests,
        global_batch=global_batch or train.batch_size * ranks,
        seed=max(values.random_seed, 0),  # never the clock: under torchrun each rank plans alone
        weights=paths,
        snapshot=snapshot and _existing(snapshot, "--snapshot"),
        parallel=parallel,
        keep=keep,
    )
    nets = [describe(net.source) for net in (train, *tests) if not net.source.factory]
    for message in dict.fromkeys([*file.warnings, *(w for net in nets for w in net.warnings)]):
        warn(message)
    return plan


def model_source(
    name: str, phase: Phase = "TEST", state: NetState | None = None, beside: Path | None = None
) -> NetSource:
    """What `--model` or `net:` names: a prototxt, a bundled net, or `my_pkg.nets:build`."""
    if not is_python_name(name) or os.path.exists(name):
        return read_net(find_model(name, beside), phase, state)
    package = name.partition(":")[0].partition(".")[0]
    for folder in (os.getcwd(), *([str(beside.parent)] if beside else [])):
        if PathFinder.find_spec(package, [folder]):
            return NetSource(path=folder, factory=name, phase=phase)
    if package not in sys.modules and not find_spec(package):
        raise InputError(
            f"net {name}: there is no module '{package}'. Install it, or add it to PYTHONPATH."
        )
    return NetSource(path="", factory=name, phase=phase)


def plan_net(
    source: NetSource, solver: Solver | None = None, folder: Path | None = None
) -> NetPlan:
    """A net with its feeds, under the solver's data keys. The data need not exist."""
    solver = solver or Solver()
    training = source.phase == "TRAIN"
    if source.factory:
        feeds = [
            DataSource(
                kind="input",
                batch_size=solver.batch_size or MODULE_BATCH_SIZE,
                shuffle=training,
                transform=Transform(scale=1 / 255),
            )
        ]
    else:
        feeds = [data_source(layer, source.path) for layer in describe(source).data_layers]
    # By the net's role: a deploy net that states TEST may still be given to train.
    feeds = [replace(feed, phase="train" if training else "test") for feed in feeds]
    if solver.data is not None:
        if len(feeds) != 1:
            raise InputError(
                f"{source.path}: the solver's data replaces one data layer, but the "
                f"{source.phase} net has {len(feeds)}. Remove that key, or change the net."
            )
        feeds = [with_data(feeds[0], solver.data, folder) or feeds[0]]
    batch_size = solver.batch_size if training else solver.test_batch_size
    feeds = [
        replace(
            feed,
            batch_size=batch_size or feed.batch_size,
            shuffle=solver.shuffle if training and solver.shuffle is not None else feed.shuffle,
            cache=solver.cache,
            stage=solver.stage_data,
        )
        for feed in feeds
    ]
    return NetPlan(source=source, feeds=feeds)


def plan_nets(file: SolverFile) -> tuple[NetPlan, list[NetPlan]]:
    """A solver's train net, and its test nets in Caffe's order. The data need not exist."""
    solver, folder = file.solver, file.path.parent
    key = next(key for key in NET_KEYS if getattr(solver, key) is not None)
    train = _source(file, key, getattr(solver, key), "TRAIN")
    sources = [
        _source(file, f"{name}[{index}]", value, "TEST")
        for name in ("test_net_param", "test_net")
        for index, value in enumerate(getattr(solver, name))
    ]
    own = len(sources)
    if key in ("net", "net_param"):
        count = max(len(solver.test_iter), len(solver.test_state))
        shared = replace(train, phase="TEST")
        if count or own:
            sources += [shared] * (count - own)
        elif solver.test_interval or _has_test_data(solver):
            sources.append(shared)
    for name in ("test_iter", "test_state"):
        if len(getattr(solver, name)) not in (0, len(sources)):
            raise InputError(
                f"{file.document.place(name)}: give one {name} for each of the {len(sources)} "
                "test nets, or none."
            )
    tests = []
    for index, source in enumerate(sources):
        state = solver.test_state[index] if solver.test_state else NetState()
        net = plan_net(replace(source, state=state), solver, folder)
        tests.append(replace(net, iterations=solver.test_iter[index] if solver.test_iter else None))
    return plan_net(replace(train, state=solver.train_state or NetState()), solver, folder), tests


def _source(file: SolverFile, key: str, value: str, phase: Phase) -> NetSource:
    place = file.document.place(key)
    if "_param" in key:
        line = place.rpartition(":")[2]
        first_line = int(line) + (file.path.suffix in (".yaml", ".yml")) if line.isdigit() else 1
        return NetSource(path=str(file.path), text=value, first_line=first_line, phase=phase)
    try:
        return model_source(value, phase, beside=file.path)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _has_test_data(solver: Solver) -> bool:
    """A solver that says nothing of testing is tested at the end, if it names test data."""
    return isinstance(solver.data, str) or bool(solver.data and solver.data.test)


def _check_trainable(net: NetPlan) -> None:
    if net.source.factory:
        return
    layers = describe(net.source).layers
    if not any(layer.type in LOSS_TYPES or any(layer.settings.loss_weight) for layer in layers):
        raise InputError(
            f"{net.source.path}: the net has no loss layer. Is it a deploy net? Train the one "
            "that has data and loss layers."
        )


def _check_feeds(net: NetPlan) -> None:
    if not net.feeds:
        raise InputError(
            f"{net.source.path}: the {net.source.phase} net has no data layer. Add one."
        )
    layers = [] if net.source.factory else describe(net.source).data_layers
    for index, feed in enumerate(net.feeds):
        layer = layers[index] if layers else None
        if layer and feed.kind == "input" and layer.type in ("CoSData", "WindowData"):
            raise layer.error("this type cannot read data here. Use a Data layer, or set data:.")
        try:
            check_source(feed)
        except InputError as error:
            raise (layer.error(str(error)) if layer else error) from None


def _existing(name: str, place: str, folder: Path | None = None) -> str:
    location = urls.resolve(name, folder)
    if not urls.exists(location):
        raise InputError(f"{place}: {location} does not exist. Check the path.")
    return location


def _snapshot_prefix(file: SolverFile) -> str:
    """Absolute. As in Caffe, a prefix that is a folder gets the solver file's name."""
    prefix = file.solver.snapshot_prefix or ""
    folder, name = os.path.split(prefix)
    path = f"{urls.resolve(folder or '.', file.path.parent)}/{name}"
    return os.path.join(path, file.path.stem) if not name or os.path.isdir(path) else path
