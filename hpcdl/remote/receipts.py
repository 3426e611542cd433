"""On the cluster: one job for each token, whichever login node the laptop comes back to."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, to_builtins

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.log import note
from hpcdl.base.quoting import quote
from hpcdl.monitor.status import statuses
from hpcdl.remote import places
from hpcdl.runs import catalog
from hpcdl.runs.files import read_typed, write_json
from hpcdl.runs.origin import read_origin
from hpcdl.runs.record import read_job
from hpcdl.runs.submissions import is_cancelled

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 90.0  # NFS may show an old date for a minute
_KEPT_SECONDS = 7 * 86400


class Receipt(Struct, kw_only=True):
    token: str
    run_dir: str | None
    host: str
    pid: int
    began_at: float
    folder: str | None = None
    error: str | None = None


def once(token: str, run_dir: str | None, submit: Callable[[], Path]) -> tuple[Path, bool]:
    """The folder that `submit` returns, and whether an earlier call with this token made it."""
    file = places.projects_folder() / ".receipts" / f"{int(token, 16):032x}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    _forget_old(file.parent)
    while True:
        receipt = Receipt(
            token=token,
            run_dir=run_dir,
            host=os.uname().nodename,
            pid=os.getpid(),
            began_at=time.time(),
        )
        try:
            write_json(file, to_builtins(receipt), exclusive=True, private=True)
        except FileExistsError:
            if folder := _outcome(file):
                if not all(map(is_cancelled, catalog.runs_in(folder))):
                    return folder, True
                file.unlink()  # the user has since cancelled or deleted that run
        else:
            return _submit(file, receipt, submit), False


def _submit(file: Path, receipt: Receipt, submit: Callable[[], Path]) -> Path:
    try:
        with _beating(file):
            receipt.folder = str(submit())
    except InputError:  # nothing is queued, and the next try may have a mended file
        file.unlink()
        raise
    except HpcdlError as error:  # such as a scheduler that has not answered, and may have the job
        receipt.error = str(error)
        raise
    finally:
        if receipt.folder or receipt.error:
            with suppress(HpcdlError):
                write_json(file, to_builtins(receipt), private=True)
    return Path(receipt.folder)


def _outcome(file: Path) -> Path | None:
    """Waits for the earlier call. None if it queued nothing."""
    beat, heard_at = 0.0, time.monotonic()
    with suppress(FileNotFoundError):
        while receipt := read_typed(file, Receipt):
            if receipt.error:
                raise HpcdlError(receipt.error)
            if receipt.folder:
                return Path(receipt.folder)
            if not beat:
                note("Waiting for the submission that was cut off.")
            if (latest := file.stat().st_mtime) != beat:
                beat, heard_at = latest, time.monotonic()
            is_over = _is_dead(receipt) or time.monotonic() - heard_at > _SILENT_SECONDS
            if is_over and read_typed(file, Receipt) == receipt:
                if folder := _left_by(receipt, beat):
                    return folder
                file.unlink()
            time.sleep(0.1)
    return None


def _left_by(receipt: Receipt, last_beat: float) -> Path | None:
    """The run of a call that was killed. A run is listed before the scheduler hears of it."""
    for folder, runs in catalog.whole_sweeps(catalog.known_runs()).items():
        if not receipt.began_at <= catalog.created_at(runs[0]) <= last_beat + _SILENT_SECONDS:
            continue
        if (job := read_job(runs[0])).is_trial:
            continue
        origin, asked = read_origin(runs[0]), job.request
        if origin and origin.token == receipt.token:
            return folder
        # The origin is written last, so a killed call leaves none, or that of an earlier start.
        is_ours = not origin and asked.stage and folder.is_relative_to(catalog.runs_folder())
        if asked.run_dir == receipt.run_dir and (is_ours or asked.run_dir):
            if statuses(runs[:1])[0].job_id:
                return folder
            raise HpcdlError(
                "the earlier submission was killed, and the scheduler does not list its job. "
                f"If `hpcdl status {quote(folder)}` does not within a minute, resume that run."
            )
    return None


def _is_dead(receipt: Receipt) -> bool:
    if receipt.host == os.uname().nodename:
        try:
            os.kill(receipt.pid, 0)
        except OSError:
            return True
    return False


@contextmanager
def _beating(file: Path) -> Iterator[None]:
    def beat() -> None:
        while not is_over.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(file)

    is_over = threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _forget_old(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _KEPT_SECONDS:
                file.unlink()
