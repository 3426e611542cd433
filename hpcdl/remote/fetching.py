"""`fetch` on the laptop. A file that is cut short stays under another name, and is continued."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.files import make_folder
from hpcdl.base.log import note
from hpcdl.base.units import counted, format_bytes
from hpcdl.remote import places, wire
from hpcdl.remote.call import Call, calling
from hpcdl.remote.ssh import Connection, LinkError
from hpcdl.runs.catalog import runs_folder
from hpcdl.runs.files import read_json, write_json

_SOURCE_FILE = "fetched.json"
_RECORDS = ("run.json", "sweep.json")  # first: they keep the copy out of the next submission
_PROGRESS_SECONDS = 5


def fetch(host: str, run: str, folder: Path | None) -> Path:
    with calling(Connection(host), {"task": "fetch", "run": run}) as call:
        listing = wire.receive(call)
        folder = folder.expanduser() if folder else runs_folder() / Path(listing["name"]).name
        try:
            with places.one_at_a_time(places.state_file("fetching", folder.resolve())):
                _claim(folder, host, listing["folder"])
                count, size = _bring(call, folder, listing["files"])
                _link(folder, listing["links"])
        except LinkError:
            raise LinkError(
                f"the connection to {host} was cut. Repeat the command: it goes on from there."
            ) from None
        except OSError as error:
            raise HpcdlError(
                f"cannot write {error.filename or folder}: {error.strerror}. "
                "Free some space or check the permissions, and repeat the command."
            ) from None
    note(f"Fetched {counted(count, 'file')}, {format_bytes(size)}, from {host}:{listing['folder']}")
    if listing["is_live"]:
        note("The run is not over. Repeat the command later for the rest.")
    return folder


def _claim(folder: Path, host: str, source: str) -> None:
    """Only an earlier copy of this very run may be written over."""
    make_folder(folder, "fetch's DIR")
    wanted = {"host": host.rpartition("@")[2], "folder": source}
    if not any(folder.iterdir()):
        write_json(folder / _SOURCE_FILE, wanted)
    elif not wanted.items() <= (read_json(folder / _SOURCE_FILE) or {}).items():
        raise InputError(
            f"{folder} holds files that are no copy of {host}:{source}. "
            "Name a new or an empty folder after the run."
        )


def _bring(call: Call, folder: Path, files: dict[str, list[int]]) -> tuple[int, int]:
    wanted, meter = {}, _Meter()
    for name in sorted(files, key=lambda name: name not in _RECORDS):
        path = wire.place_in(folder, name)
        if path and name != _SOURCE_FILE and not _is_current(path, *files[name]):
            wanted[name] = _beginning(path)
            meter.total += max(0, files[name][0] - wanted[name][0])
    wire.send(call, wanted)
    return sum(_receive(call, folder / name, meter) for name in wanted), meter.done


def _is_current(path: Path, size: int, date: int) -> bool:
    with suppress(OSError):
        entry = path.lstat()
        return entry.st_size == size and entry.st_mtime_ns // 1000 == date // 1000
    return False


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name[-200:]}.fetching")


def _beginning(path: Path) -> tuple[int, str]:
    """What a cut has left of it or, since logs grow, its last copy."""
    for known in (_partial(path), path):
        if known.is_file():
            return known.stat().st_size, wire.digest_of(known)
    return 0, ""


def _receive(call: Call, path: Path, meter: "_Meter") -> bool:
    if (about := wire.receive(call)) is None:
        return False
    partial = _partial(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_continued = partial.exists()
    partial.touch(mode=about["mode"] & 0o777 | 0o600)
    if about["start"] and not is_continued:
        shutil.copyfile(path, partial)
    with partial.open("ab") as file:
        file.truncate(about["start"])
        for piece in wire.receive_content(call):
            file.write(piece)
            meter.add(len(piece))
    os.utime(partial, ns=(about["date"], about["date"]))
    partial.replace(path)
    return True


def _link(folder: Path, links: dict[str, str]) -> None:
    """Such as `last.ckpt`. The cluster lists only those that stay inside the run."""
    for name, target in links.items():
        path, leads_to = wire.place_in(folder, name), wire.place_in(folder, target)
        if path and leads_to and leads_to.exists() and (path.is_symlink() or not path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(os.path.relpath(leads_to, path.parent))


class _Meter:
    def __init__(self) -> None:
        self.done, self.total, self._shown_at = 0, 0, time.monotonic()

    def add(self, size: int) -> None:
        self.done += size
        if time.monotonic() - self._shown_at > _PROGRESS_SECONDS and sys.stderr.isatty():
            note(f"{format_bytes(self.done)} of {format_bytes(max(self.done, self.total))}")
            self._shown_at = time.monotonic()
