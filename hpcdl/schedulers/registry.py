"""The schedulers by name, and which of them this machine has."""

import os
from pathlib import Path

from hpcdl.base.errors import InputError, suggest
from hpcdl.schedulers.base import Host, Scheduler
from hpcdl.schedulers.local import Local
from hpcdl.schedulers.lsf import Lsf
from hpcdl.schedulers.pbs import Pbs
from hpcdl.schedulers.sge import Sge
from hpcdl.schedulers.slurm import Slurm

LOCAL = Local()
# Slurm first: its sites often install look-alikes of the others' commands.
SCHEDULERS: dict[str, Scheduler] = {
    scheduler.name: scheduler for scheduler in (Slurm(), Lsf(), Sge(), Pbs(), LOCAL)
}


def scheduler_named(name: str) -> Scheduler:
    if name not in SCHEDULERS:
        raise InputError(f"--scheduler: there is no {name!r}. {suggest(name, SCHEDULERS)}")
    return SCHEDULERS[name]


def detect_scheduler() -> Scheduler:
    """The one whose commands come first on PATH; `local` if there is none."""
    path = [Path(folder) for folder in os.get_exec_path()]
    found = {
        scheduler: path.index(folder)
        for scheduler in SCHEDULERS.values()
        if scheduler.has_queue and (folder := scheduler.location())
    }
    return min(found, key=found.__getitem__, default=LOCAL)


def current_allocation(name: str | None = None) -> tuple[Scheduler, list[Host]]:
    for scheduler in [scheduler_named(name)] if name else SCHEDULERS.values():
        if hosts := scheduler.allocation():
            return scheduler, hosts
    raise InputError(f"this is not a {name} job: its host list is not in the environment.")
