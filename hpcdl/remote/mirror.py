"""The cluster's copy of a project. Only what the laptop sent is ever replaced or deleted."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.base.log import warn
from hpcdl.remote import wire
from hpcdl.runs.files import read_json, write_json

Files = Mapping[str, Sequence[str | int]]  # as in a Parcel


class Mirror:
    def __init__(self, top: Path) -> None:
        self.top = top
        self._own = top.parent / ".sent" / top.name  # outside the copy, which is frozen whole
        self._sent: dict[str, list[str | int]] = {}  # each file's digest, size and date
        with suppress(HpcdlError):
            self._sent = (read_json(self._own / "files.json") or {}).get("files", {})

    def wanted(self, files: Files) -> list[str]:
        """Those that are not here as they are on the laptop. Links are made at once."""
        wanted = []
        for name, (digest, mode) in files.items():
            path = self._place(name)
            if path and self._digest(name) == digest:
                self._record(name, str(digest))
                if mode and (path.stat().st_mode ^ int(mode)) & 0o100:
                    path.chmod(int(mode) & ~_umask())
            elif not path or not self._can_replace(name):
                warn(f"{self.top / name} is behind a link, or a folder. It is left as it is.")
            elif str(digest).startswith("-> "):
                self._clear(name)
                path.symlink_to(str(digest)[3:])
                self._record(name, str(digest))
            else:
                wanted.append(name)
        return wanted

    def others(self, files: Files) -> list[str]:
        """Sent before, but not now. A queued job may need one that the laptop still has."""
        return [name for name in self._sent if name not in files]

    def receive(self, name: str, mode: int, pieces: Iterable[bytes]) -> None:
        self._own.mkdir(parents=True, exist_ok=True)
        aside, digest = self._own / f"{os.urandom(4).hex()}.part", hashlib.sha256()
        try:
            with open(os.open(aside, os.O_WRONLY | os.O_CREAT, mode | 0o600), "wb") as file:
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
            self._clear(name, unlink=False)
            aside.replace(self.top / name)
        finally:
            aside.unlink(missing_ok=True)
        self._record(name, digest.hexdigest())

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self._is_as_sent(name):
                (self.top / name).unlink()
                with suppress(OSError):  # Python would import an empty folder
                    for parent in Path(name).parents[:-1]:
                        (self.top / parent).rmdir()
            self._sent.pop(name, None)

    def save(self) -> None:
        self._own.mkdir(parents=True, exist_ok=True)
        write_json(self._own / "files.json", {"files": self._sent}, synced=False)

    def _place(self, name: str) -> Path | None:
        """What was sent as a file or a link may have become a folder."""
        if not wire.place_in(self.top, name):
            self.remove(str(parent) for parent in Path(name).parents[:-1])
        return wire.place_in(self.top, name)

    def _can_replace(self, name: str) -> bool:
        path = self.top / name
        if path.is_dir() and not path.is_symlink():
            self.remove([one for one in self._sent if one.startswith(f"{name}/")])
        return not path.is_dir() or self._is_as_sent(name)

    def _clear(self, name: str, *, unlink: bool = True) -> None:
        path = self.top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(path) and not self._is_as_sent(name):
            kept = self._own / time.strftime("kept-%Y%m%d-%H%M%S") / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.rename(kept)
            warn(f"{name} had been changed on the cluster. That version is now {kept}")
        elif unlink:
            path.unlink(missing_ok=True)

    def _is_as_sent(self, name: str) -> bool:
        is_known = name in self._sent and bool(wire.place_in(self.top, name))
        return is_known and self._digest(name) == self._sent[name][0]

    def _digest(self, name: str) -> str | None:
        path = self.top / name
        if path.is_symlink():
            return f"-> {path.readlink()}"
        if not path.is_file():
            return None
        known = self._sent.get(name)
        return str(known[0]) if known and known[1:] == _stamp(path) else wire.digest_of(path)

    def _record(self, name: str, digest: str) -> None:
        self._sent[name] = [digest, *_stamp(self.top / name)]


def _stamp(path: Path) -> list[int]:
    entry = path.lstat()
    return [entry.st_size, entry.st_mtime_ns]


def _umask() -> int:
    os.umask(mask := os.umask(0))
    return mask
