"""Bringing a run's stage/ up to date. Jobs work there, so only hpcdl's own files may be touched."""

import hashlib
import itertools
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from hpcdl.base.errors import HpcdlError
from hpcdl.base.files import replacing
from hpcdl.base.log import note, warn
from hpcdl.runs import leases
from hpcdl.runs.directory import RunDir
from hpcdl.runs.files import read_typed, write_json
from hpcdl.runs.summary import summary_or_blank

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Source:
    path: Path
    is_link: bool = False  # to be linked to, not copied

    def fingerprint(self) -> str:
        return f"-> {self.path}" if self.is_link else _digest(self.path)


class _Staged(Struct):
    files: dict[str, str]  # by path in stage/: the fingerprint of what hpcdl put there


def update_stage(run: RunDir, sources: Mapping[str, Source]) -> None:
    """`sources` are by their paths in stage/. Call it before the run's record is replaced."""
    listed = read_typed(run.staged_list, _Staged)
    known = listed.files if listed else _presumed_staged(run)
    wanted = {name: source.fingerprint() for name, source in sources.items()}
    found = {name: _fingerprint(run, name) for name in known}
    untouched = {name for name in known if found[name] == known[name]}
    outdated = sorted(name for name in untouched if found[name] != wanted.get(name))
    if outdated and not listed:
        _set_aside(run, outdated)
    for name in outdated:
        _remove(run, name)

    present = {name: _fingerprint(run, name) for name in wanted}
    missing = [name for name in wanted if present[name] is None]
    current = [name for name in wanted if name in known and present[name] == wanted[name]]
    # Listed before they are written, so that a staging that was cut short can be repeated.
    write_json(run.staged_list, {"files": {name: wanted[name] for name in (*current, *missing)}})
    for name in missing:
        _place(sources[name], run.stage / name)

    changed = {name for name in known.keys() - untouched - wanted.keys() if found[name]}
    in_the_way = {name for name in wanted if present[name] not in (None, wanted[name])}
    if kept := sorted(changed | in_the_way):
        warn(
            f"a job has written {_listing(kept)} in {run.stage}, so that is kept and not updated. "
            "To use your own version, move the job's away and submit again."
        )


def _fingerprint(run: RunDir, name: str) -> str | None:
    """None if the place is free. Nothing is reached through a link: it leads to other files."""
    path = run.stage / name
    for parent in reversed(Path(name).parents[:-1]):
        folder = run.stage / parent
        if folder.is_symlink() or folder.is_file():
            return "blocked"
    if path.is_symlink():
        return f"-> {path.readlink()}"
    if path.is_file():
        return _digest(path)
    return "no file" if path.exists() else None


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _place(source: Source, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_link:
        target.symlink_to(source.path)
    else:
        with replacing(target, synced=False) as aside:
            shutil.copy2(source.path, aside)


def _remove(run: RunDir, name: str) -> None:
    (run.stage / name).unlink(missing_ok=True)
    with suppress(OSError):  # Python would import an empty folder
        for parent in Path(name).parents[:-1]:
            (run.stage / parent).rmdir()


def _presumed_staged(run: RunDir) -> dict[str, str]:
    """Older releases kept no list. Their copies kept their dates, from before the submission."""
    entries = {
        path: path.lstat()
        for folder, folders, files in os.walk(run.stage)
        for path in (Path(folder, name) for name in (*folders, *files))
        if path.is_symlink() or path.is_file()
    }
    if not entries:
        return {}
    first_copy = min(entry.st_ctime for entry in entries.values())
    submitted = min(summary_or_blank(run).created_at or math.inf, first_copy)
    started = min((when for when in _starts(run) if when > submitted), default=math.inf)
    # A job may unpack old files, but their change time tells. Moving the run resets that for all.
    latest_copy = started if first_copy < started else math.inf
    names = [
        str(path.relative_to(run.stage))
        for path, entry in entries.items()
        if (entry.st_mtime < started if path.is_symlink() else entry.st_mtime <= submitted)
        and entry.st_ctime < latest_copy
    ]
    return {name: _fingerprint(run, name) or "" for name in names}


def _starts(run: RunDir) -> Iterable[float]:
    for attempt in range(1, leases.attempts_started(run) + 1):
        with suppress(HpcdlError):
            if lease := read_typed(leases.lease_file(run, attempt), leases.Lease):
                yield lease.started_at


def _set_aside(run: RunDir, names: list[str]) -> None:
    """A date is no proof, so nothing is deleted on the strength of one."""
    places = (run.path / f"stage-before-{number}" for number in itertools.count(1))
    folder = next(place for place in places if not place.exists())
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (run.stage / name).rename(folder / name)
    note(f"The earlier {_listing(names)} went to {folder}.")


def _listing(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
