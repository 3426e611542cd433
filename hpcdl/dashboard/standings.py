"""Each run's metric and its last value. A sweep's runs share the metric, as in `hpcdl best`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpcdl.dashboard.views import RunView
from hpcdl.monitor import ranking
from hpcdl.runs.directory import RunDir
from hpcdl.runs.following import metrics_stamp
from hpcdl.runs.metrics import finite


@dataclass
class _Standing:
    stamp: tuple[object, ...]
    logged: list[ranking.Metric]
    by: ranking.Ranking | None = None
    value: float | None = None
    shown: dict[str, Any] = field(default_factory=dict)


class Standings:
    """It reads a metrics file again only when that has changed."""

    def __init__(self) -> None:
        self._runs: dict[RunDir, _Standing] = {}

    def update(self, views: Sequence[RunView]) -> set[RunDir]:
        """Returns the runs whose metrics have changed."""
        groups, known, changed = defaultdict(list), {}, set()
        for view in views:
            run, request = view.status.run, view.summary.request
            stamp = metrics_stamp(run), request.metric, request.goal
            standing = self._runs.get(run)
            if not standing or standing.stamp != stamp:
                standing = _Standing(stamp, ranking.logged_metrics(run, request.metric))
                changed.add(run)
            known[run] = standing
            groups[view.sweep_folder or run].append(view)
        self._runs = known
        for members in groups.values():
            if any(view.status.run in changed for view in members):
                self._rank(members)
        return changed

    def of(self, run: RunDir) -> dict[str, Any]:
        """For its row. `score` is null for NaN, and absent if the run has not logged the metric."""
        return self._runs[run].shown

    def key(self, run: RunDir) -> tuple[int, float]:
        standing = self._runs[run]
        return standing.by.key(standing.value) if standing.by else (0, 0.0)

    def _rank(self, members: list[RunView]) -> None:
        request = members[0].summary.request
        standings = {view.status.run: self._runs[view.status.run] for view in members}
        logged = {metric for standing in standings.values() for metric in standing.logged}
        if request.metric:
            metric = ranking.matching(request.metric, logged)
        else:
            metric = ranking.default_metric(logged) if logged else None
        by = ranking.ranking_by(metric, request.goal) if metric else None
        for run, standing in standings.items():
            if by is None:
                standing.by = None
                standing.shown = {"unlogged": request.metric} if request.metric else {}
            elif standing.by != by:
                standing.by, standing.value = by, ranking.last_value(run, by.metric)
                standing.shown = {"metric": str(by.metric), "goal": by.goal}
                if standing.value is not None:
                    standing.shown["score"] = finite(standing.value)
