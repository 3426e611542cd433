"""`hpcdl.log`: a script's metrics, for `status`, `best` and the dashboard."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

from . import probe
from .environment import RUN_DIR, attempt, heartbeat, is_first_rank

_PHASES = "train|training|val|valid|validation|eval|test"
_PHASE_FIRST = re.compile(rf"(?i)(?P<phase>{_PHASES})[/_](?P<name>.+)")
_PHASE_LAST = re.compile(rf"(?i)(?P<name>.+)[/_](?P<phase>{_PHASES})")
_RESERVED = ("iteration", "attempt", "phase", "time", "net")

_warned: set[str] = set()


def log(step: int, phase: str = "train", **metrics: Any) -> None:
    """Record numbers, or tensors of one element. `max_iter=N` gives the run's last step.

    Every rank may call it, and rank 0 records. Outside a job it does nothing.
    """
    log_all(step, phase, metrics)


def log_all(step: int, phase: str, metrics: Mapping[str, Any]) -> None:
    heartbeat()
    if not (folder := os.environ.get(RUN_DIR)) or not is_first_rank():
        return
    probe.mark(probe.LOGS)
    record = record_of(int(step), str(phase), metrics, attempt(), time.time())
    try:
        with open(os.path.join(folder, "metrics.jsonl"), "a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a kill
            file.write(b"\n" * is_cut + json.dumps(record).encode() + b"\n")
    except OSError as error:
        _warn_once(f"cannot record metrics in {folder}: {error.strerror}.")


def record_of(
    step: int, phase: str, metrics: Mapping[str, Any], attempt: int, at: float
) -> dict[str, Any]:
    record: dict[str, Any] = {"attempt": attempt, "iteration": step, "phase": phase}
    for name, value in metrics.items():
        try:
            number = value.item() if hasattr(value, "item") else value
            number = number if type(number) is int else float(number)
        except (TypeError, ValueError, RuntimeError):
            _warn_once(f"the metric {name!r} is not one number, so it is left out.")
            continue
        record[f"{name}_" if name in _RESERVED else name] = (
            number if math.isfinite(number) else None
        )
    return {**record, "time": round(at, 3)}


def by_phase(metrics: Mapping[str, Any], default: str = "train") -> dict[str, dict[str, Any]]:
    """Other tools put the phase in the name: val_loss, train/loss, Loss/test."""
    phases: dict[str, dict[str, Any]] = {}
    for tag, value in metrics.items():
        found = _PHASE_FIRST.fullmatch(tag) or _PHASE_LAST.fullmatch(tag)
        phase, name = (found["phase"].lower(), found["name"]) if found else (default, tag)
        phases.setdefault("train" if phase == "training" else phase, {})[name] = value
    return phases


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        print(f"hpcdl: warning: {message}", file=sys.stderr)
