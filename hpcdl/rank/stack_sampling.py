"""Sampling the main thread's stack from another thread of the same process."""

from __future__ import annotations

import json
import linecache
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from . import probe
from .environment import joined_rank

_PAUSE_SECONDS = 0.013  # unlike any usual length of a step
_MOST_FRAMES, _MOST_STACKS, _MOST_COLLECTIVES = 80, 60, 40


def reply(name: str, seconds: float, thread: int) -> None:
    """The file `name` appears empty at once, and is replaced by the samples."""
    path = probe.path(name) or ""
    with suppress(OSError):
        open(path, "w").close()
        seen: Counter[tuple[tuple[str, ...], bool]] = Counter()
        end = time.monotonic() + seconds
        while not seen or time.monotonic() < end:
            seen[_look(thread)] += 1
            time.sleep(_PAUSE_SECONDS)
        samples = [
            {"frames": frames, "is_blocked": is_blocked, "count": count}
            for (frames, is_blocked), count in seen.most_common(_MOST_STACKS)
        ]
        found = {"samples": samples, "collectives": _collectives(), "joined_as": joined_rank()}
        with open(f"{path}.part", "w") as file:
            json.dump(found, file)
        os.replace(f"{path}.part", path)


def _look(thread: int) -> tuple[tuple[str, ...], bool]:
    """The frames, innermost first, and whether it sleeps in a call that waits for other ranks."""
    frame, frames = sys._current_frames().get(thread), []
    places: list[tuple[str, str, int]] = []
    while frame and len(places) < _MOST_FRAMES:
        places.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    frames = [f"{function} ({file}:{line})" for function, file, line in places]
    if not places:
        return (), False
    function, file, line = places[0]
    # DDP's backward pass both computes and waits. On a GPU this thread sleeps through both.
    is_backward = function in ("_engine_run_backward", "backward") and not _uses_cuda()
    is_wait = ".wait(" in linecache.getline(file, line)
    return tuple(frames), (is_backward or is_wait) and _is_asleep()


def _uses_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def _is_asleep() -> bool:
    with suppress(OSError), open("/proc/self/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] == b"S"
    return False


def _collectives() -> list[dict[str, Any]]:
    """The latest in torch's flight recorder. It has one for Gloo and one for NCCL."""
    c10d, entries = sys.modules.get("torch._C._distributed_c10d"), []
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with suppress(AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError):
            entries += [
                {
                    "group": str(entry["process_group"][0]),
                    "number": int(entry["collective_seq_id"]),
                    "name": entry["profiling_name"].rpartition(":")[2],
                }
                for entry in json.loads(getattr(c10d, name)())["entries"][-_MOST_COLLECTIVES:]
                if not entry.get("is_p2p")
            ]
    return entries
