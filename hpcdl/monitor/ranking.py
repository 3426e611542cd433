"""Which metric runs are compared by, and which run is best. It needs no numpy.

ranking = choose_ranking(runs, request.metric, request.goal)
best_first = ranked(runs, ranking)
"""

import heapq
import math
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from hpcdl.base.errors import InputError
from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir
from hpcdl.runs.following import TEST_PHASES, metrics_stamp, recent_records, records_naming
from hpcdl.runs.summary import summary_or_blank
from hpcdl.runs.timeline import phase_of

_RUNS_SAMPLED = 32  # for the names of their metrics: those that have logged most
_RECORDS_SEARCHED = 200
_NAMES_LISTED = 40
# What each word for a phase means. A bare name takes the first of these that is logged.
_ROLES = dict.fromkeys(TEST_PHASES, "val") | {"test": "test"}
_ROLES |= {"train": "train", "training": "train"}
_PREFERRED_ROLES = ("test", "val", "train", "")
_LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|\b(err|errors?|ppl|nll|bp[bc]|r?mse|mae|mape|[wc]er|fid|cost|regret)\b"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|reward|score|bleu|rouge|per sec|throughput|success|likelihood"
    r"|\b(acc\d*|top ?\d+|f1|r2|(roc)?auc|auroc|m?ap\d*|m?iou|dice|psnr|ssim|ndcg|mrr|mcc"
    r"|returns?|correlation|pearson|spearmanr?|exact match)\b"
)
_COUNTERS = {"epoch", "step", "global step", "lr", "learning rate"}


class Metric(NamedTuple):
    phase: str
    name: str

    def __str__(self) -> str:
        return f"{self.phase}/{self.name}"


class Ranking(NamedTuple):
    metric: Metric
    goal: str  # min or max

    def key(self, value: float | None) -> tuple[int, float]:
        """Sorts the best first, then NaN, then the runs that have no value."""
        if value is None or math.isnan(value):
            return 1 + (value is None), 0.0
        return 0, value if self.goal == "min" else -value


def choose_ranking(
    runs: Sequence[RunDir], name: str | None = None, goal: str | None = None
) -> Ranking | None:
    """None while nothing is logged. Without `name`, the choice may change as more is logged."""
    longest = heapq.nlargest(_RUNS_SAMPLED, runs, key=metrics_stamp)
    logged = _logged_by(longest, name)
    if name and not matching(name, logged):
        logged = _logged_by(runs, name)
    if not logged:
        return None
    return ranking_by(find_metric(name, logged) if name else default_metric(logged), goal)


def ranking_of(
    runs: Sequence[RunDir], name: str | None = None, goal: str | None = None
) -> Ranking | None:
    """By default, as the runs were submitted. Their --goal holds only for their own metric."""
    asked = summary_or_blank(runs[0]).request
    if (found := choose_ranking(runs, name or asked.metric, goal)) is None:
        return None
    is_theirs = not name or bool(asked.metric and matching(asked.metric, [found.metric]))
    return ranking_by(found.metric, goal or (asked.goal if is_theirs else None))


def ranking_by(metric: Metric, goal: str | None = None) -> Ranking:
    return Ranking(metric, goal or goal_of(metric.name) or "min")


def ranked(runs: Iterable[RunDir], ranking: Ranking) -> list[tuple[RunDir, float | None]]:
    """Each run with its last value, the best first. Equal runs keep their order."""
    values = [(run, last_value(run, ranking.metric)) for run in runs]
    return sorted(values, key=lambda pair: ranking.key(pair[1]))


def last_value(run: RunDir, metric: Metric) -> float | None:
    """NaN if it was not finite, and None if the run never logged it."""
    points = (_point(record, metric) for record in records_naming(run, metric.name))
    return next((point[1] for point in points if point), None)


def series(run: RunDir, metric: Metric) -> list[tuple[int, float]]:
    """The curve that the dashboard draws, with one value for each iteration: the later."""
    return list(dict(filter(None, (_point(one, metric) for one in metrics.read(run)))).items())


def logged_metrics(run: RunDir, name: str | None = None) -> list[Metric]:
    """Those logged lately. If `name` is none of them, the whole file is searched for it."""
    logged = _metrics_in(recent_records(run))
    if name and not matching(name, logged):
        word = max(_stem(name)[1].split() or [name], key=len).replace("accuracy", "acc")
        for spelling in dict.fromkeys([word, *re.findall(re.escape(word), name, re.IGNORECASE)]):
            logged += _metrics_in(islice(records_naming(run, spelling), _RECORDS_SEARCHED))
    return list(dict.fromkeys(logged))


def find_metric(name: str, logged: Collection[Metric]) -> Metric:
    if found := matching(name, logged):
        return found
    names = sorted(map(str, logged))
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    raise InputError(
        f"no run has logged a metric {name!r}. "
        f"Choose from: {', '.join(names[:_NAMES_LISTED]) or '(there are none)'}{more}."
    )


def matching(name: str, logged: Collection[Metric]) -> Metric | None:
    """By `phase/name`, by the name alone, or as other tools write it: val_loss, Loss/eval."""
    exact = [one for one in logged if str(one) == name]
    if found := exact or [one for one in logged if one.name == name]:
        return min(found, key=_preference)
    role, stem = _stem(name)
    meanings = {one: _meaning(one) for one in logged}
    found = [one for one in logged if meanings[one][1] == stem]
    if role:
        kin = ("train",) if role == "train" else ("test", "val")
        same = [one for one in found if meanings[one][0] == role]
        found = same or [one for one in found if meanings[one][0] in kin]
    return min(found, key=_preference, default=None)


def default_metric(logged: Collection[Metric]) -> Metric:
    """Test accuracy, else test loss, else training loss, else the likeliest of the rest."""

    def order(metric: Metric) -> tuple[object, ...]:
        role, stem = _meaning(metric)
        is_test = role in ("test", "val")
        is_accuracy = bool(re.search(r"accuracy|\b(acc ?1|top ?1)\b", stem)) and "err" not in stem
        wishes = [is_test and is_accuracy, is_test and "loss" in stem, "loss" in stem]
        wishes += [is_test and bool(goal_of(stem)), bool(goal_of(stem)), stem not in _COUNTERS]
        return [not wish for wish in wishes], len(stem), _preference(metric)

    return min(logged, key=order)


@lru_cache(1024)
def goal_of(name: str) -> str | None:
    """None if the name does not tell."""
    words = " ".join(_words(name))
    if _LOWER_IS_BETTER.search(words):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(words) else None


def _logged_by(runs: Iterable[RunDir], name: str | None) -> set[Metric]:
    return {metric for run in runs for metric in logged_metrics(run, name)}


def _metrics_in(records: Iterable[metrics.Record]) -> list[Metric]:
    by_keys = {(phase_of(record), *record): record for record in records}
    return [
        Metric(keys[0], name)
        for keys, record in by_keys.items()
        for name in metrics.measurements(record)
    ]


def _point(record: metrics.Record, metric: Metric) -> tuple[int, float] | None:
    value = record.get(metric.name, "")
    if (value is None or type(value) in (int, float)) and phase_of(record) == metric.phase:
        number = metrics.finite(value)
        return record["iteration"], math.nan if number is None else number
    return None


def _words(name: str) -> list[str]:
    return ["accuracy" if word == "acc" else word for word in re.findall(r"[^\W_]+", name.lower())]


@lru_cache(1024)
def _stem(name: str) -> tuple[str, str]:
    """The phase that a name speaks of, if any, and the rest of it."""
    words = _words(name)
    roles = [_ROLES[word] for word in words if word in _ROLES]
    return "".join(roles[-1:]), " ".join(word for word in words if word not in _ROLES) or name


def _meaning(metric: Metric) -> tuple[str, str]:
    """A script may log `val_loss` in the phase `train`."""
    role, stem = _stem(metric.name)
    return role or _ROLES.get(metric.phase.lower(), ""), stem


def _preference(metric: Metric) -> tuple[int, Metric]:
    return _PREFERRED_ROLES.index(_meaning(metric)[0]), metric
