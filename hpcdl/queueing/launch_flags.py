"""The flags of `hpcdl run --job`, in queued scripts and in users' own templates.

Our templates pass none: the job reads its record. This list is closed, so that a new field of
the record needs no line here.
"""

from msgspec.structs import replace

from hpcdl.base.quoting import quote
from hpcdl.runs.record import Job
from hpcdl.runs.request import Request, flag_of, parse_gpu_indices

_OPTIONAL = (
    "hostfile",
    "gpu",
    "grace",
    "signal",
    "stall_timeout",
    "before",
    "archive",
    "container",
)


def command_line(job: Job) -> str:
    return " ".join('"$PYTHON"' if word == job.python else quote(word) for word in job.command)


def launch_flags(job: Job) -> list[str]:
    """Quoted, as the lines that they are wrapped into."""
    request, asked = job.request, job.resources
    lines = [
        f"--scheduler {job.site.scheduler} --engine {job.engine} --nodes {asked.nodes} "
        f"--ranks-per-node {asked.ranks_per_node} --cores {asked.cores or 0} --gpus {asked.gpus}"
    ]
    lines += ["--server"] * request.servers + ["--requeue"] * request.requeue
    values = {flag_of(name): getattr(request, name) for name in _OPTIONAL}
    lines += [f"{flag} {quote(value)}" for flag, value in values.items() if value is not None]
    lines += [f"--env {quote(f'{name}={value}')}" for name, value in request.env.items()]
    return [*lines, f"-- {command_line(job)}"]


def with_launch_flags(job: Job, flags: Request) -> Job:
    """The record, changed by whichever of those flags a script gives."""
    given = {name: getattr(flags, name) for name in _OPTIONAL}
    request = replace(
        job.request,
        **{name: value for name, value in given.items() if value is not None},
        env=job.request.env | flags.env,
        requeue=job.request.requeue or flags.requeue,
    )
    asked = job.resources
    gpus = 0 if flags.cpu else asked.gpus if flags.gpus is None else flags.gpus
    one_per_gpu = len(parse_gpu_indices(flags.gpu) or []) or flags.gpus
    resources = replace(
        asked,
        ranks_per_node=flags.ranks_per_node or one_per_gpu or asked.ranks_per_node,
        cores=asked.cores if flags.cores is None else flags.cores or None,
        gpus=gpus,
    )
    return replace(
        job,
        command=flags.command or job.command,
        engine=job.engine if flags.engine == "auto" else flags.engine,
        request=request,
        resources=resources,
    )
