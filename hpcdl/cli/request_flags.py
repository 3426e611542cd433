"""The flags that are fields of a Request. Their types and defaults come from there."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click
from msgspec import inspect

from hpcdl.runs.request import Request, default_of, flag_of, parse_assignments, value_type

Function = TypeVar("Function", bound=Callable[..., None])
Group = Mapping[str, str]  # each field's help, after its metavar and a | where it has one

SIZE: Group = {
    "gpus": "GPUs per node.",
    "cpu": "No GPUs; by default, whole nodes.",
    "cores": "Cores per node; 0 is all of them.",
    "ranks_per_node": "Default: one per GPU, else one.",
}
RANKS: Group = {
    "ranks": "In all. Default: one per GPU, else one.",
    "gpu": "0,1|all | Indices among the GPUs granted.",
    "hostfile": "FILE | Hosts to start ranks on.",
    "engine": "auto|horovod|torch | auto: Horovod where it works, else torch.",
}
CLUSTER: Group = {
    "scheduler": "NAME | Default: detected.",
    "site": "NAME|FILE | The site profile.",
}
QUEUE: Group = {
    "mem": "10G | Memory per node.",
    "time_min": "TIME | Accept a walltime as short as this, to start sooner.",
    "gpu_type": "The kind of GPU, as the site names it.",
    "queue": "The queue or partition.",
    "project": "The project or account to charge.",
    "qos": "The quality of service, where the scheduler has one.",
    "exclusive": "Share no node.",
    "exclude": "HOSTS | Nodes to avoid.",
    "directives": "A raw directive; repeatable.",
    "modules": "To `module load`; repeatable.",
}
NAMING: Group = {
    "name": "The run's name.",
    "run_dir": "DIR | Where the run is kept; an unfinished one continues.",
}
TRAINING: Group = {
    "solver": "FILE | Train with this solver: YAML or prototxt, or one in models/.",
    "overrides": "KEY=VALUE | Any solver key; repeatable.",
    "weights": "FILE | A .safetensors or .caffemodel.",
    "snapshot": "FILE | Resume from this snapshot.",
    "global_batch": "Samples per step over all ranks.",
    "parallel": "data|model|hybrid|async | How work is split.",
    "keep": "Snapshots to keep; 0 keeps all.",
    "stage_data": "Copy each node's part of the data to local scratch.",
}
# For every command that supervises ranks.
LAUNCH: Group = {
    "time": "1:30:00|90m|2h | The walltime.",
    "grace": "SECONDS | How long before the walltime to stop.",
    "stall_timeout": "SECONDS | End the attempt if a rank is silent this long.",
    "idle_timeout": "TIME | End the job if its GPUs, or else its cores, do nothing this long.",
    "restarts": "Restarts inside the allocation, after a killed rank or a stall.",
}
OWN_COMMAND: Group = {
    "env": "NAME=VALUE | For the ranks; repeatable.",
    "before": "SCRIPT | Run once on each node, first.",
    "archive": "FILE | Unpacked on each node; bin/ on PATH.",
    "data": "NAME=PATH | Copied or unpacked to each node's disk, as {NAME}; repeatable.",
    "container": "IMAGE | Run the ranks in Apptainer.",
    "requeue": "Warn the command before the walltime, and continue it in a new job.",
    "signal": "USR1 | The signal that warns the command.",
}
JOB: Group = {
    "nodes": "Nodes; the other amounts are for each.",
    "priority": "Among your own jobs; higher is sooner.",
    "mail": "ADDRESS | Told of the job's end.",
    "template": "FILE | Your own template.",
    "conda": "ENV | To `conda activate`.",
    "venv": "DIR | A virtual environment.",
    "stage": "PATH | Freeze this code now; repeatable.",
    "trial": "TIME | Run this briefly first; the job starts only if that does not fail.",
    "skip_checks": "Do not check the script's imports and launcher.",
    "after": "RUN | Start only once this has completed.",
    "after_any": "RUN | Start only once this has ended, however it ended.",
    "max_attempts": "How often a job may outlive its walltime.",
    "retries": "New jobs after a node failure.",
}
SWEEP: Group = {
    "sweep": "KEY=A,B | A run for each value, or KEY=log|uniform|int:LOW:HIGH; repeatable.",
    "points": "FILE | A run for each row of this CSV or JSON Lines file.",
    "samples": "N | Draw this many of the sweep's points at random.",
    "seed": "Another seed gives other samples.  [default: 0]",
    "throttle": "Runs of a sweep at a time; with --pack, allocations.",
    "pack": "N | Runs of a sweep at a time in each allocation.",
    "runs_per_gpu": "N | Packed runs that share each GPU.",
    "run_time": "TIME | A packed run starts only if this much walltime is left.",
    "metric": "NAME | What the runs are ranked by.",
    "goal": "min|max | Which end of the metric is best.",
    "halving": "Stop the worst runs early, by --metric.",
    "first_rung": "STEP | Where --halving first compares the runs.",
}
EVERY: Group = {
    **SIZE, **RANKS, **QUEUE, **JOB, **SWEEP,
    **NAMING, **CLUSTER, **TRAINING, **OWN_COMMAND, **LAUNCH,
}  # fmt: skip

command = click.argument("command", nargs=-1, metavar="[-- COMMAND...]")


def flags(*wanted: Group | str, required: str = "") -> Callable[[Function], Function]:
    """Gives a command these groups of flags, and single ones by their fields' names."""
    names = [name for one in wanted for name in ([one] if isinstance(one, str) else one)]

    def decorate(function: Function) -> Function:
        for name in reversed(dict.fromkeys(names)):
            function = _option(name, is_required=name == required)(function)
        return function

    return decorate


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields whose flags were typed, as a Request takes them."""
    fields = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value is not None and value is not False and value != ()
    }
    if "env" in fields:
        fields["env"] = parse_assignments(fields["env"])
    return fields


def request_from(values: Mapping[str, Any]) -> Request:
    return Request(**given(values))


def _option(name: str, *, is_required: bool) -> Callable[[Function], Function]:
    metavar, _, text = EVERY[name].rpartition(" | ")
    kind = value_type(name)
    if default := default_of(name):
        text += f"  [default: {default}]"
    settings: dict[str, Any] = {"help": text, "metavar": metavar or None, "required": is_required}
    if isinstance(kind, inspect.BoolType):
        settings["is_flag"] = True
    elif isinstance(kind, inspect.IntType | inspect.FloatType):
        settings["type"] = int if isinstance(kind, inspect.IntType) else float
    else:
        settings["multiple"] = isinstance(kind, inspect.ListType | inspect.DictType)
    return click.option(flag_of(name), name, **settings)
