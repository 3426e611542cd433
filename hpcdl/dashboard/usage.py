"""usage.jsonl as curves against elapsed time. Memory grows with the nodes, not with the time."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcdl.runs.directory import RunDir
from hpcdl.runs.following import MetricsCursor
from hpcdl.runs.metrics import Record, finite

BINS = 360  # of time. When they are full, neighbours merge
MOST_SOURCES = 4096  # nodes or GPUs in one chart
MOST_LINES = 8  # with more nodes or GPUs than this, a chart has only their range
_LONGEST_SECONDS = 366 * 86400  # of an attempt. Past it, a time is taken for damage
_PEAKS = ("memory", "gpu_memory")
# How the nodes or GPUs make one line.
_COMBINED = {
    "cores": "most",
    "memory": "most",
    "read": "total",
    "written": "total",
    "gpu_busy": "mean",
    "gpu_memory": "most",
    "gpu_watts": "mean",
}

Source = tuple[str, int | None]  # a node, and one of its GPUs


class _Series:
    """One quantity of one source: for each bin, its peak or its integral, and the time covered."""

    def __init__(self, is_peak: bool) -> None:
        self._is_peak = is_peak
        self._amounts, self._seconds = array("d", bytes(8 * BINS)), array("d", bytes(8 * BINS))

    def add(self, value: float, overlaps: list[tuple[int, float]]) -> None:
        amounts = self._amounts
        for at, seconds in overlaps:
            amounts[at] = (
                max(amounts[at], value) if self._is_peak else amounts[at] + value * seconds
            )
            self._seconds[at] += seconds

    def merge_neighbours(self) -> None:
        combine = np.maximum if self._is_peak else np.add
        for stored, merge in ((self._amounts, combine), (self._seconds, np.add)):
            bins = np.frombuffer(stored)
            bins[: BINS // 2], bins[BINS // 2 :] = merge(bins[::2], bins[1::2]), 0

    def values(self) -> NDArray[np.float64]:
        amounts, seconds = np.frombuffer(self._amounts), np.frombuffer(self._seconds)
        return np.where(seconds > 0, amounts if self._is_peak else amounts / seconds, math.nan)


class Usage:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._start()

    def _start(self) -> None:
        self.cursor = MetricsCursor(self._run, self._run.usage_file, parse)
        self._series: dict[str, dict[Source, _Series]] = defaultdict(dict)
        self._width, self._elapsed = 2.0, 0.0  # seconds
        self._attempt_starts: dict[float | None, float] = {}
        self._clock_starts: dict[tuple[float | None, str], float] = {}

    def read_on(self) -> None:
        if self.cursor.was_rewritten():
            self._start()
        for sample in self.cursor.read():
            if overlaps := self._overlaps(sample):
                for quantity, source, value in _readings(sample):
                    known = self._series[quantity]
                    if source not in known and len(known) < MOST_SOURCES:
                        known[source] = _Series(quantity in _PEAKS)
                    if source in known:
                        known[source].add(value, overlaps)

    def curves(self) -> list[dict[str, Any]]:
        count = math.ceil(self._elapsed / self._width)
        ends = np.minimum(self._width * np.arange(1, count + 1), self._elapsed).round(1).tolist()
        with np.errstate(all="ignore"):
            return [
                {"quantity": quantity, "seconds": ends, **_curve(known, _COMBINED[quantity], count)}
                for quantity in _COMBINED
                if (known := self._series.get(quantity))
            ]

    def _overlaps(self, sample: Record) -> list[tuple[int, float]]:
        """The bins that a sample covers, and for how long.

        Attempts follow each other without the wait between. Each node counts from its own first
        sample, because the nodes' clocks may disagree.
        """
        attempt, moment, seconds = finite(sample.get("attempt")), sample["time"], sample["seconds"]
        since = moment - self._clock_starts.setdefault((attempt, sample["node"]), moment - seconds)
        if not 0 < since < _LONGEST_SECONDS:
            return []
        end = self._attempt_starts.setdefault(attempt, self._elapsed) + since
        start, self._elapsed = end - min(seconds, since), max(self._elapsed, end)
        while self._elapsed > BINS * self._width:
            self._width *= 2
            for known in self._series.values():
                for series in known.values():
                    series.merge_neighbours()
        width = self._width
        bins = range(int(start // width), math.ceil(end / width))
        return [(at, min(end, (at + 1) * width) - max(start, at * width)) for at in bins]


def parse(lines: Iterable[bytes]) -> Iterator[Record]:
    """Cut lines, and others that are no sample, are passed over."""
    for line in lines:
        try:
            sample = json.loads(line)
            is_timed = finite(sample["time"]) is not None and (finite(sample["seconds"]) or 0) > 0
            if is_timed and type(sample["node"]) is str:
                yield sample
        except (ValueError, TypeError, KeyError, RecursionError):
            continue


def _readings(sample: Record) -> Iterator[tuple[str, Source, float]]:
    """Memory in GiB, and I/O in MiB a second."""
    node, seconds, gpus = (sample["node"], None), sample["seconds"], sample.get("gpus")
    fields: list[tuple[str, Source, object, float]] = [
        ("cores", node, sample.get("cores"), 1),
        ("memory", node, sample.get("memory_mib"), 1024),
        ("read", node, sample.get("read_mib"), seconds),
        ("written", node, sample.get("written_mib"), seconds),
    ]
    for gpu in gpus if isinstance(gpus, list) else []:
        if isinstance(gpu, dict) and type(gpu.get("index")) is int:
            source = sample["node"], gpu["index"]
            fields += [
                ("gpu_busy", source, gpu.get("busy"), 1),
                ("gpu_memory", source, gpu.get("memory_mib"), 1024),
                ("gpu_watts", source, gpu.get("watts"), 1),
            ]
    for quantity, source, value, unit in fields:
        if (number := finite(value)) is not None and number >= 0:
            yield quantity, source, number / unit


def _curve(known: dict[Source, _Series], combined: str, count: int) -> dict[str, Any]:
    sources = sorted(known)
    table = np.array([known[source].values()[:count] for source in sources])
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)
    total = np.where(np.isnan(high), math.nan, np.nansum(table, axis=0))
    value = {"most": high, "total": total, "mean": total / np.isfinite(table).sum(axis=0)}[combined]
    curve: dict[str, Any] = {"value": _listed(value)}
    if len(sources) > 1:
        curve["combined"] = combined
        if combined != "total":
            curve |= {"low": _listed(low), "high": _listed(high)}
        if len(sources) <= MOST_LINES:
            curve["lines"] = [
                {"name": name, "value": _listed(row)}
                for name, row in zip(_names(sources), table, strict=True)
            ]
    return curve


def _names(sources: list[Source]) -> list[str]:
    if len({node for node, _ in sources}) == 1:
        return [f"GPU {gpu}" for _, gpu in sources]
    return [node if gpu is None else f"{node} GPU {gpu}" for node, gpu in sources]


def _listed(column: NDArray[np.float64]) -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in column.tolist()]
