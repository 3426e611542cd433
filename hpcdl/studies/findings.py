"""What is known of a study so far: its jobs' states, its table and its prediction."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.base.log import note, warn
from hpcdl.base.units import counted
from hpcdl.monitor.status import ACTIVE, Status, statuses
from hpcdl.studies import scaling, scaling_table
from hpcdl.studies.predict_link import choose_link
from hpcdl.studies.scaling import Study


@dataclass(frozen=True)
class Findings:
    jobs: int
    unfinished: list[Status]
    failed: list[Status]
    never_started: list[str]
    text: str  # the table and the recommendation
    figures: dict[str, Any]  # the same, for JSON

    @property
    def state(self) -> str:
        if self.failed or self.never_started:
            return "failed"
        return "pending" if self.unfinished else "completed"


def collect(folder: Path, study: Study, min_efficiency: float) -> Findings:
    """Also saves the table and its plot in the folder."""
    started = scaling.started_runs(folder, study)
    found = statuses(started)  # first: a job that has ended by now has printed its report
    unfinished = [status for status in found if status.state in ACTIVE or status.query_error]
    return Findings(
        len(study.points),
        unfinished,
        [status for status in found if status.state != "completed" and status not in unfinished],
        [point.name for point in study.points if scaling.run_of(folder, point) not in started],
        *_tabulate(folder, study, min_efficiency),
    )


def _tabulate(folder: Path, study: Study, min_efficiency: float) -> tuple[str, dict[str, Any]]:
    results = scaling.read_results(folder, study)
    if not (rows := scaling_table.measured_rows(results)):
        return "", {"rows": []}
    baseline = results.timings.get(study.points[0])
    kind = "strong" if study.timing.global_batch else "weak"
    title = f"{next(iter(results.timings.values()))['model']}, {kind} scaling"
    reply: dict[str, Any] = {}
    lines = []
    link = choose_link(results.link, study.bandwidth, study.latency)
    awaits_link = link.is_assumed and study.points[-1].parallel == scaling.LINK
    if study.predict and baseline and not awaits_link:
        from hpcdl.studies.predict import misses, predict

        if link.is_assumed:
            warn("the link is only assumed. State --bandwidth and --latency, or add --nodes 1,2.")
        found = predict(study, baseline, link, up_to=study.predict, min_efficiency=min_efficiency)
        for miss in misses(found, rows, study.unit):
            warn(miss)
        rows, best = rows + found.rows, found.best
        reply["recommendation"] = {"parallel": best.parallel, f"{study.unit}s": best.count}
        reply["assumptions"] = found.assumptions
        lines = ["", "The predicted rows were not run. They assume:"]
        lines += [f"- {line}" for line in found.assumptions]
        lines.append(
            f"\nRecommended, by prediction: {counted(best.count, study.unit)} with --parallel "
            f"{best.parallel}, the fastest at an efficiency of {min_efficiency:.0%} or more."
        )
    elif study.predict:
        note("The prediction needs the smallest job's result, and the link's or --bandwidth.")
    table = scaling_table.build_table(rows, rows[0] if baseline else None, study.unit)
    text = "\n".join([scaling_table.format_table(table), *lines])
    note(f"Wrote {' and '.join(map(str, scaling_table.save(table, folder, title)))}")
    return text, {"rows": json.loads(table.to_json(orient="records")), **reply}
