"""Runs in order of a metric."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hpcdl.api.jobs import RunName, status_all
from hpcdl.base.errors import InputError
from hpcdl.base.log import note
from hpcdl.monitor import ranking
from hpcdl.runs.attempts import State
from hpcdl.runs.directory import RunDir
from hpcdl.runs.metrics import finite
from hpcdl.runs.summary import summary_or_blank


@dataclass(frozen=True)
class RankedRun:
    run: RunDir
    name: str
    values: dict[str, str]  # of the swept keys
    metric: float | None  # its last value: NaN if it diverged, None if it never logged one
    state: State


@dataclass(frozen=True)
class Leaderboard:
    metric: str | None  # None while nothing has been logged
    goal: str | None
    runs: list[RankedRun]  # the best first

    def to_json(self) -> dict[str, Any]:
        runs = [
            {**vars(one), "run": str(one.run.path), "metric": finite(one.metric)}
            for one in self.runs
        ]
        return {"metric": self.metric, "goal": self.goal, "runs": runs}


def best(
    runs: RunName | Iterable[RunName], *, metric: str | None = None, goal: str | None = None
) -> Leaderboard:
    """`metric` and `goal` default to what the sweep was submitted with, and then to a guess."""
    if goal not in (None, "min", "max"):
        raise InputError(f"--goal cannot be {goal!r}. Choose min or max.")
    found = {one.run: one for one in status_all(runs if isinstance(runs, Iterable) else [runs])}
    by = ranking.ranking_of(list(found), metric, goal) if found else None
    if by and not goal and not ranking.goal_of(by.metric.name):
        note(f"Taking the {'lowest' if by.goal == 'min' else 'highest'} {by.metric} for the best.")
    order = ranking.ranked(found, by) if by else [(run, None) for run in found]
    rows = [
        RankedRun(run, found[run].name, summary_or_blank(run).sweep, value, found[run].state)
        for run, value in order
    ]
    return Leaderboard(str(by.metric) if by else None, by.goal if by else None, rows)
