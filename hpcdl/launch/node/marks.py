"""The agent's end of a rank's probe folder. rank/probe.py is the other."""

import os
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from hpcdl.launch.messages import Mark
from hpcdl.rank import probe


class Marks:
    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder) if folder else None
        self._pids: dict[str, list[int]] = defaultdict(list)
        self._untold: list[Mark] = []
        self._position = 0
        self._lock = threading.Lock()
        with suppress(OSError):
            if self.folder:
                self.folder.mkdir(exist_ok=True)

    def pids(self, *names: str) -> list[int]:
        """Of the processes that made these marks, in order. They may have ended."""
        with self._lock:
            self._read_on()
            return [pid for name in names for pid in self._pids[name]]

    def take_new(self) -> list[Mark]:
        with self._lock:
            self._read_on()
            new, self._untold = self._untold, []
        return new

    def _read_on(self) -> None:
        if not self.folder:
            return
        with suppress(OSError, ValueError), (self.folder / probe.MARKS_FILE).open("rb") as file:
            file.seek(self._position)
            for line in file.read().split(b"\n")[:-1]:
                self._position += len(line) + 1
                pid, name, value = os.fsdecode(line).split(" ", 2)
                self._pids[name].append(int(pid))
                self._untold.append((int(pid), name, value))
