"""What `hpcdl scale` prints and saves of a study, finished or not."""

import json
import sys
from pathlib import Path
from typing import Any

from hpcdl.base.errors import EXIT_FAILED
from hpcdl.base.log import note, warn
from hpcdl.base.quoting import quote
from hpcdl.base.units import counted
from hpcdl.cli.queued import wait_and_explain
from hpcdl.monitor.status import ACTIVE, statuses
from hpcdl.monitor.why import diagnose
from hpcdl.studies import scaling, scaling_table
from hpcdl.studies.predict_link import choose_link
from hpcdl.studies.scaling import Study


def collect(
    folder: Path, study: Study, *, wait: bool, min_efficiency: float, as_json: bool
) -> None:

    runs = [scaling.run_of(folder, point) for point in study.points]
    started = [run for run in runs if run.exists()]
    if wait:
        wait_and_explain(started)
    found = statuses(started)  # first: a job that has ended by now has printed its report
    reply = _report(folder, study, min_efficiency, as_json)
    open_ = [status for status in found if status.state in ACTIVE or status.query_error]
    failed = [status for status in found if status.state != "completed" and status not in open_]
    for status in [] if wait else failed:
        note(f"error: {status.name}: {diagnose(status)}")
    if never := [run.path.name for run in runs if run not in started]:
        note(f"error: the study was interrupted before {', '.join(never)}. Start another.")
    if open_:
        note(
            f"{len(open_)} of {len(runs)} jobs have yet to end. "
            f"Collect them with `hpcdl scale {quote(folder)}`; --wait waits."
        )
    state = "failed" if failed or never else "pending" if open_ else "completed"
    if as_json:
        print(json.dumps({"study": str(folder), "state": state, **reply}))
    if state == "failed":
        sys.exit(EXIT_FAILED)


def _report(folder: Path, study: Study, min_efficiency: float, quiet: bool) -> dict[str, Any]:
    """Save and print what is known so far. Returns the same, for --json."""

    results = scaling.read_results(folder, study)
    if not (rows := scaling_table.measured_rows(results)):
        return {"rows": []}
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
    if not quiet:
        print("\n".join([scaling_table.format_table(table), *lines]))
    note(f"Wrote {' and '.join(map(str, scaling_table.save(table, folder, title)))}")
    return {"rows": json.loads(table.to_json(orient="records")), **reply}
