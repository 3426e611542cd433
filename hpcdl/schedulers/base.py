"""What hpcdl needs from a scheduler, and how its commands are run."""

import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.runs.attempts import State
from hpcdl.sites.profile import Site

COMMAND_TIMEOUT_SECONDS = 120

# A job that inherited these from the shell that submitted it would take them for its own.
_NOT_INHERITED = (
    *("CUDA_VISIBLE_DEVICES", "HPCDL_DEADLINE", "HPCDL_GRACE", "PE_HOSTFILE"),
    *("SBATCH_ARRAY", "SLURM_ARRAY", "SLURM_CPU", "SLURM_JOB", "SLURM_MEM", "SLURM_STEP"),
)


class SchedulerError(HpcdlError):
    """A scheduler command failed, or its reply made no sense."""


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None


@dataclass(frozen=True)
class QueueEntry:
    state: State
    native_state: str
    reason: str = ""


@dataclass(frozen=True)
class RemoteStart:
    """A launcher's command line. `identity` is what each task it starts is to call itself."""

    prefix: list[str]
    identity: str  # a number, or the name of the variable that holds one
    through_shell: bool = False  # the far side splits the arguments again


class Scheduler(ABC):
    name: ClassVar[str]
    submit_program: ClassVar[str]
    directive_prefix: ClassVar[str] = "#"
    forbidden_in_paths: ClassVar[str] = ""
    mpirun_remote_shell: ClassVar[str | None] = None  # where Open MPI would otherwise use ssh

    def location(self) -> Path | None:
        """The folder on PATH that holds this scheduler's commands."""
        found = shutil.which(self.submit_program)
        return Path(found).parent if found else None

    def check_path(self, path: Path) -> None:
        for character in str(path):
            if character in self.forbidden_in_paths or not character.isprintable():
                raise InputError(
                    f"{self.name} cannot express the path {str(path)!r}, because of the "
                    f"{character!r} in it. Choose another place with --run-dir."
                )

    def verify(self, script: str, site: Site) -> None:  # noqa: B027
        """Raise InputError if the scheduler's own dry run says that the job could never start."""

    @abstractmethod
    def submit(self, script: Path, site: Site) -> str:
        """Queue the script and return the job id."""

    @abstractmethod
    def task_id(self, job_id: str, index: int) -> str:
        """The id of one element of an array, counting from 1."""

    @abstractmethod
    def query(self, job_ids: Sequence[str]) -> dict[str, QueueEntry]:
        """Those of the jobs that the scheduler still lists, from one command."""

    def explain(self, job_id: str) -> str:
        """Why one job waits or how it ended, from slower commands; empty if they do not know."""
        return ""

    @abstractmethod
    def cancel(self, job_ids: Sequence[str], *, force: bool = False) -> None:
        """`force` is for a job that has a dead node."""

    @abstractmethod
    def allocation(self) -> list[Host] | None:
        """The hosts of the job that this process runs in, if it is one of this scheduler's."""

    @abstractmethod
    def remote_starts(self, hosts: Sequence[Host], remote: Sequence[int]) -> list[RemoteStart]:
        """How to start one task on each of the hosts whose indices are in `remote`."""

    def down_hosts(self) -> set[str]:
        """Short names. Only a scheduler that keeps a dead node's jobs running need say."""
        return set()

    def discover(self) -> dict[str, Any]:
        """Site profile keys, from questioning the live scheduler."""
        return {}

    def _send(
        self, options: list[str], site: Site, script: Path | str
    ) -> subprocess.CompletedProcess[str]:
        """Run the submit program on a script file, or on a script's text."""
        extra = [item.format(project=site.project) for item in site.submit_arguments]
        command = [self.submit_program, *options, *extra]
        if isinstance(script, Path) and not site.submit_on_stdin:
            return call([*command, str(script)], environment=job_environment())
        text = script.read_text(encoding="utf-8") if isinstance(script, Path) else script
        return call(command, stdin=text, environment=job_environment())

    def _refusal(self, reply: subprocess.CompletedProcess[str]) -> str:
        said = " ".join(f"{reply.stdout} {reply.stderr}".split()) or f"exit {reply.returncode}"
        return (
            f"{self.submit_program} refused the job: {said}\n"
            "Nothing is queued. Compare the request (--dry-run) with `hpcdl site show`."
        )


def job_environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}


def call(
    command: Sequence[str], *, stdin: str = "", environment: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=stdin,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise SchedulerError(f"cannot run {command[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise SchedulerError(
            f"{command[0]} gave no answer in {COMMAND_TIMEOUT_SECONDS} s. Is the scheduler down?"
        ) from None


def output_of(command: Sequence[str], *, tolerating: Sequence[str] = ()) -> str:
    """Standard output. A failure raises, unless its message has one of the `tolerating` texts."""
    reply = call(command)
    said = " ".join(f"{reply.stderr} {reply.stdout}".split())
    if reply.returncode and not any(text in said for text in tolerating):
        raise SchedulerError(f"{command[0]} failed: {said[:500] or reply.returncode}")
    return reply.stdout


def merge_hosts(hosts: Iterable[Host]) -> list[Host]:
    """One entry a name, in first-seen order. A host named n times has n slots."""
    merged: dict[str, Host] = {}
    for host in hosts:
        if earlier := merged.get(host.name):
            host = Host(host.name, (earlier.slots or 1) + (host.slots or 1))
        merged[host.name] = host
    return list(merged.values())
