"""run.json: everything about a run that was resolved and frozen when it was submitted."""

import sys
import time
from typing import Any

import msgspec
from msgspec import Struct, field

from hpcdl.base.errors import HpcdlError
from hpcdl.queueing.resources import Resources
from hpcdl.runs.directory import RunDir
from hpcdl.runs.request import Request
from hpcdl.sites.profile import Site

TRAINER = ["-m", "hpcdl.train"]


class Job(Struct, kw_only=True):
    name: str
    command: list[str]
    cwd: str
    engine: str
    request: Request
    site: Site
    resources: Resources
    training: dict[str, Any] | None = None
    sweep: dict[str, str] = {}
    git: dict[str, Any] | None = None
    python: str = sys.executable
    created_at: float = field(default_factory=time.time)

    @property
    def is_resumable(self) -> bool:
        return self.training is not None or self.request.requeue


def read_job(run: RunDir) -> Job:
    try:
        return msgspec.convert(run.record(), Job)
    except msgspec.ValidationError as error:
        raise HpcdlError(f"{run.record_file} is damaged: {error}.") from None


def write_job(run: RunDir, job: Job) -> None:
    run.write_record(msgspec.to_builtins(job))
