"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Run = Annotated[str, Argument(metavar="RUN", help="A run directory, a name or a job id.")]
Runs = Annotated[list[str], Argument(metavar="RUN...", help="Run directories, names or job ids.")]
Command = Annotated[list[str] | None, Argument(metavar="[-- COMMAND...]", help="Run by each rank.")]
Name = Annotated[str | None, Option(help="The run's name.")]
RunDirectory = Annotated[
    str | None,
    Option("--run-dir", metavar="DIR", help="Where the run is kept; an unfinished one continues."),
]
SchedulerName = Annotated[
    str | None, Option("--scheduler", metavar="sge|slurm|lsf|pbs|local", help="Default: detected.")
]
SiteName = Annotated[str | None, Option("--site", metavar="NAME|FILE", help="The site profile.")]
Wait = Annotated[bool, Option("--wait", help="Wait for the end; exit 0 only if it completed.")]

Ranks = Annotated[int | None, Option(min=1, max=1 << 20, help="Default: one a GPU, else one.")]
Gpu = Annotated[str | None, Option(metavar="0,1|all", help="Indices among the GPUs granted.")]
Hostfile = Annotated[Path | None, Option(metavar="FILE", help="Hosts to start ranks on.")]
Engine = Annotated[
    str, Option(metavar="auto|horovod|torch", help="auto: Horovod where it works, else torch.")
]
Gpus = Annotated[int | None, Option(help="GPUs a node.")]
Cpu = Annotated[bool, Option("--cpu", help="No GPUs; by default, whole nodes.")]
Cores = Annotated[int | None, Option(help="Cores a node; 0 is all of them.")]
Mem = Annotated[str | None, Option(metavar="10G", help="Memory a node.")]
RanksPerNode = Annotated[int | None, Option(help="Default: one a GPU, else one.")]
Time = Annotated[str | None, Option(metavar="1:30:00|90m|2h", help="The walltime.")]
Queue = Annotated[str | None, Option(help="The queue or partition.")]
GpuType = Annotated[str | None, Option(help="The kind of GPU, as the site names it.")]
Project = Annotated[str | None, Option(help="The project or account to charge.")]
Qos = Annotated[str | None, Option(help="Slurm's quality of service.")]
Exclusive = Annotated[bool, Option("--exclusive", help="Share no node.")]
Directives = Annotated[list[str] | None, Option(help="A raw directive; repeatable.")]
Modules = Annotated[list[str] | None, Option(help="To `module load`; repeatable.")]
Exclude = Annotated[list[str] | None, Option(metavar="HOSTS", help="Nodes to avoid.")]

Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any solver key; repeatable.")
]
Weights = Annotated[str | None, Option(metavar="FILE", help="A .safetensors or .caffemodel.")]
Snapshot = Annotated[str | None, Option(metavar="FILE", help="Resume from this snapshot.")]
GlobalBatch = Annotated[int | None, Option(min=1, help="Samples a step over all ranks.")]
Parallel = Annotated[str, Option(metavar="data|model|hybrid|async", help="How work is split.")]
Keep = Annotated[int | None, Option(min=0, help="Snapshots to keep; 0 keeps all.")]
StageData = Annotated[
    bool, Option("--stage-data", help="Copy each node's part of the data to local scratch.")
]

Env = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For the ranks; repeatable.")]
Before = Annotated[str | None, Option(metavar="SCRIPT", help="Run once on each node, first.")]
Archive = Annotated[str | None, Option(metavar="FILE", help="Unpacked on each node; bin/ on PATH.")]
Container = Annotated[str | None, Option(metavar="IMAGE", help="Run the ranks in Apptainer.")]
Requeue = Annotated[
    bool, Option("--requeue", help="Warn the command before the walltime; continue it on exit 75.")
]
Signal = Annotated[str | None, Option(metavar="USR1", help="The signal that warns the command.")]
Grace = Annotated[
    float | None, Option(metavar="SECONDS", help="How long before the walltime to stop.")
]
StallTimeout = Annotated[
    float | None, Option(metavar="SECONDS", help="End the attempt if a rank is silent this long.")
]
