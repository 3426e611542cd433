"""A run's metrics as curves of bounded size, kept up to date by reading only what is new."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcdl.monitor.progress import MOST_METRICS
from hpcdl.runs.directory import RunDir
from hpcdl.runs.following import MetricsCursor
from hpcdl.runs.metrics import PLACE_KEYS, Record, finite

MOST_POINTS = 1000  # of one curve: about one a pixel

Column = NDArray[np.float64]
_ABSENT = math.nan
_NOT_FINITE = math.inf  # the run wrote null or NaN: a gap in the curve


class _Table:
    """One phase's records, a column a metric, in the blocks in which they were read."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._blocks: list[dict[str, Column]] = []

    def add(self, records: list[Record], room: int) -> None:
        present = dict.fromkeys(name for record in records for name in record)
        block = {name: _column(records, name) for name in ("iteration", "time")}
        for name in present:
            if name in self.names or (room > 0 and name not in PLACE_KEYS):
                column = _column(records, name)
                if not np.isnan(column).all():  # as for text, and for lists
                    room -= name not in self.names
                    block[name], self.names[name] = column, None
        self._blocks.append(block)

    def columns(self) -> dict[str, Column]:
        if len(self._blocks) > 1:
            names = ("iteration", "time", *self.names)
            self._blocks = [{name: self._joined(name) for name in names}]
        return self._blocks[0]

    def _joined(self, name: str) -> Column:
        return np.concatenate(
            [
                block[name] if name in block else np.full(len(block["time"]), _ABSENT)
                for block in self._blocks
            ]
        )


class History:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._rewrites = 0
        self._start()

    def _start(self) -> None:
        self._cursor = MetricsCursor(self._run)
        self._tables: dict[str, _Table] = defaultdict(_Table)
        self._seconds = 0.0
        self._previous: tuple[object, float] | None = None  # attempt and time

    @property
    def version(self) -> str:
        return f"{self._rewrites}.{self._cursor.position}"

    @property
    def fraction_read(self) -> float:
        cursor = self._cursor
        return cursor.position / max(cursor.size, cursor.position + 1) if cursor.has_more else 1.0

    def read_on(self) -> bool:
        """Take in one more block of the file. True if there is more."""
        if self._cursor.was_rewritten():
            self._rewrites += 1
            self._start()
        by_phase = defaultdict(list)
        for record in self._cursor.read():
            record["time"] = self._running_seconds(record)
            net = record.get("net")
            by_phase[f"{record['phase']} {net}" if net else record["phase"]].append(record)
        for phase, records in by_phase.items():
            if phase in self._tables or len(self._tables) < MOST_METRICS:
                room = MOST_METRICS - sum(len(table.names) for table in self._tables.values())
                self._tables[phase].add(records, room)
        return self._cursor.has_more

    def curves(self) -> list[dict[str, Any]]:
        found = []
        for phase, table in self._tables.items():
            columns = table.columns()
            for name in table.names:
                rows = np.flatnonzero(~np.isnan(columns[name]))
                rows = rows[_standing(columns["iteration"][rows])]
                points = _thinned(*(columns[key][rows] for key in ("iteration", "time", name)))
                found.append({"phase": phase, "metric": name, **points})
        return found

    def _running_seconds(self, record: Record) -> float:
        """Since the first record, without the waits between attempts."""
        if (moment := finite(record.get("time"))) is None:
            return _ABSENT
        attempt = record.get("attempt")
        if self._previous and self._previous[0] == attempt and moment > self._previous[1]:
            self._seconds += moment - self._previous[1]
        self._previous = attempt, moment
        return self._seconds


def _column(records: list[Record], name: str) -> Column:
    values = (record.get(name, "") for record in records)
    return np.array(
        [v if type(v) is float and v == v else _cell(v) for v in values], dtype=np.float64
    )


def _cell(value: object) -> float:
    if (number := finite(value)) is not None:
        return number
    return _NOT_FINITE if value is None or type(value) is float else _ABSENT


def _standing(iterations: Column) -> NDArray[np.bool_]:
    """An attempt that goes back to a snapshot undoes what was written after that."""
    least_later = np.minimum.accumulate(iterations[::-1])[::-1]
    return np.append(iterations[:-1] < least_later[1:], True)


def _thinned(iterations: Column, seconds: Column, values: Column) -> dict[str, Any]:
    """Means of neighbours, with their range so that no spike is lost. The last point is exact."""
    count, spread = len(values), {}
    values = np.where(np.isfinite(values), values, math.nan)
    if count > MOST_POINTS:
        # A width that only doubles keeps the old points still while the run adds new ones.
        width = 1 << math.ceil(math.log2((count - 1) / (MOST_POINTS - 1)))
        starts = np.append(np.arange(0, count - 1, width), count - 1)
        middles = (starts + np.append(starts[1:], count) - 1) // 2
        spread = {
            "low": _listed(np.fmin.reduceat(values, starts)),
            "high": _listed(np.fmax.reduceat(values, starts)),
        }
        is_number = ~np.isnan(values)
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(np.where(is_number, values, 0.0), starts)
            values = totals / np.add.reduceat(is_number, starts, dtype=np.float64)
        iterations, seconds = iterations[middles], seconds[middles]
    return {
        "iteration": iterations.astype(np.int64).tolist(),
        "seconds": _listed(seconds),
        "value": _listed(values),
        **spread,
    }


def _listed(column: Column) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in column.tolist()]
