"""The files that a job has just written, from a search that gives up before it is a burden."""

import heapq
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

SEARCH_SECONDS = 0.5
_MOST_FOLDERS, _MOST_ENTRIES = 400, 2000  # the second in one folder: with more, it is a data set
_OTHERS_FOLDER = {"pyvenv.cfg", "conda-meta", "run.json", "sweep.json"}


def files_since(roots: Iterable[str], since: float) -> Iterator[str]:
    """Recently changed folders come first. `since` is by the file system's clock."""
    tops = dict.fromkeys(map(os.path.realpath, roots))
    folders, seen = [(-float("inf"), top) for top in tops], set(tops)
    heapq.heapify(folders)
    give_up = time.monotonic() + SEARCH_SECONDS
    for _ in range(_MOST_FOLDERS):
        if not folders or time.monotonic() > give_up:
            return
        folder = heapq.heappop(folders)[1]
        for entry in _entries(folder, is_top=folder in tops):
            with suppress(OSError):
                changed_at = entry.stat().st_mtime
                if not entry.is_dir():
                    yield from [entry.path] * (changed_at >= since)
                elif (real := os.path.realpath(entry.path)) not in seen:
                    seen.add(real)
                    heapq.heappush(folders, (-changed_at, real))


def _entries(folder: str, *, is_top: bool) -> list["os.DirEntry[str]"]:
    with suppress(OSError), os.scandir(folder) as listing:
        entries = list(itertools.islice(listing, _MOST_ENTRIES))
        if is_top or _OTHERS_FOLDER.isdisjoint(entry.name for entry in entries):
            return [one for one in entries if one.name not in (".git", "__pycache__")]
    return []
