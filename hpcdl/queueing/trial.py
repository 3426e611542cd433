"""`--trial`: a short run of the same command, in a folder of its own, which the job waits for."""

import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hpcdl.base.errors import HpcdlError
from hpcdl.base.log import note
from hpcdl.base.paths import absolute, working_folder
from hpcdl.queueing.cancel import cancel
from hpcdl.queueing.handover import UnconfirmedError
from hpcdl.queueing.prepare import Prepared
from hpcdl.queueing.resources import resolve_resources
from hpcdl.queueing.stage import MARKS_OF_NO_CODE, MAX_STAGE_BYTES, Stage, split_flag
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job
from hpcdl.runs.request import Request

MOST_ENTRIES, MOST_IN_A_FOLDER, LARGEST_COPY_BYTES = 5000, 500, 4 << 20

Queued = tuple[RunDir, list[RunDir]]


def submit_after_trial(
    request: Request, prepared: Prepared, queue: Callable[[Request, Prepared], Queued]
) -> Queued:
    """Of a sweep, the first run is tried."""
    job = _trial_of(prepared.jobs[0], f"{prepared.name}-trial")
    job.request.run_dir = request.run_dir and _free_sibling(request.run_dir)
    cwd = working_folder()
    stage = prepared.stage or (_Shadow(cwd, cwd, [], []) if not job.training else None)
    trial = queue(job.request, replace(prepared, name=job.name, jobs=[job], stage=stage))[0]
    note(f"The job starts if its trial does not fail: {trial.path}")
    waiting = [
        replace(one, request=replace(one.request, after=[*one.request.after, str(trial.path)]))
        for one in prepared.jobs
    ]
    try:
        return queue(request, replace(prepared, jobs=waiting))
    except HpcdlError as error:
        if not isinstance(error, UnconfirmedError):
            with suppress(HpcdlError):
                cancel([trial])
        raise


def _trial_of(job: Job, name: str) -> Job:
    asked = job.request
    request = replace(
        asked,
        time=asked.trial,
        queue=job.site.trial_queue or asked.queue,
        **dict.fromkeys(("time_min", "mail", "grace", "pack", "throttle")),
        **dict.fromkeys(("requeue", "halving"), False),
        retries=0,
        restarts=0,
    )
    training = job.training
    if training:  # its weights must not take the place of the real run's
        training = replace(training, solver=replace(training.solver, snapshot_prefix=""))
    resources = resolve_resources(request, job.site)
    job = replace(job, name=name, request=request, resources=resources, training=training)
    return replace(job, is_trial=True, sweep={})


def _free_sibling(run_dir: str) -> str:
    names = (f"{absolute(Path(run_dir))}-trial{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class _Shadow(Stage, frozen=True):
    """The working folder again: small files copied, and large ones and data sets linked."""

    def redirect(self, word: str, run: RunDir) -> str:
        flag, text = split_flag(word)
        path = Path(os.path.normpath(self.cwd / text))
        if text.startswith("/") and path.is_relative_to(self.cwd) and not _is_in_environment(path):
            return flag + str(self.frozen(path, run))
        return flag + str(path) if text.startswith("../") else word

    def copy(self, run: RunDir, command: list[str]) -> None:
        folders, entries, size = deque([self.cwd]), 0, 0
        try:
            while folders:
                folder = folders.popleft()
                paths = _listed(folder, MOST_ENTRIES if folder == self.cwd else MOST_IN_A_FOLDER)
                is_data = paths is None or entries > MOST_ENTRIES or _is_apart(folder)
                if is_data and folder != self.cwd:
                    self.frozen(folder, run).symlink_to(folder)
                    continue
                self.frozen(folder, run).mkdir(parents=True)
                for path in paths or folder.iterdir():
                    entries += 1
                    if path.is_dir() and not path.is_symlink():
                        folders.extend([path] * (path != run.path))
                    elif _is_small(path) and (size := size + path.stat().st_size) < MAX_STAGE_BYTES:
                        shutil.copy2(path, self.frozen(path, run))
                    else:
                        self.frozen(path, run).symlink_to(path)
        except OSError as error:
            raise HpcdlError(
                f"cannot make the trial's working folder: {error}. Use --stage, or free some space."
            ) from None


def _listed(folder: Path, most: int) -> list[Path] | None:
    with suppress(OSError), os.scandir(folder) as listing:
        paths = [Path(entry.path) for entry in itertools.islice(listing, most + 1)]
        return paths if len(paths) <= most else None
    return None


def _is_apart(folder: Path) -> bool:
    return folder.name == ".git" or any((folder / mark).exists() for mark in MARKS_OF_NO_CODE)


def _is_in_environment(path: Path) -> bool:
    return any(map(_is_apart, path.parents))


def _is_small(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= LARGEST_COPY_BYTES
