"""From one measured job and a link to every strategy's speed at sizes that were not run."""

from dataclasses import dataclass
from typing import Any

from hpcdl.base.units import counted
from hpcdl.studies.predict_link import Link
from hpcdl.studies.predict_net import Anatomy
from hpcdl.studies.predict_step import Shape, Speeds, Step
from hpcdl.studies.scaling import STRATEGIES, Study
from hpcdl.studies.scaling_table import Row

TOLERANCE = 0.2


@dataclass(frozen=True)
class Prediction:
    rows: list[Row]
    best: Row
    assumptions: list[str]


def predict(
    study: Study, baseline: dict[str, Any], link: Link, *, up_to: int, min_efficiency: float
) -> Prediction:
    """`baseline` is the report of the study's first point."""
    anatomy, timing, smallest = Anatomy(study.timing), study.timing, study.points[0].count
    ranks_each, passes = max(1, baseline["ranks"] // smallest), timing.solver.iter_size
    speeds = _speeds(baseline, passes, anatomy.weight_bytes)

    def row(parallel: str, count: int) -> Row:
        ranks = count * ranks_each
        batch = timing.global_batch or baseline["batch_size"] * ranks
        shape = Shape(
            parallel=parallel,
            nodes=count,
            ranks_per_node=ranks_each,
            global_batch=batch,
            passes=passes,
            fp16=timing.solver.gradient_compression == "fp16",
        )
        step = Step(shape, anatomy.layout(parallel, ranks), speeds, link)
        return Row(
            source="predicted",
            parallel=parallel,
            count=count,
            ranks=ranks,
            global_batch=batch,
            step_ms=1e3 * step.seconds,
            samples_per_second=batch * passes / step.seconds,
            communication_ms=1e3 * step.waited_seconds,
            bytes_sent_per_step=round(step.bytes_sent),
        )

    counts = {up_to, *(p.count for p in study.points), *(2**n for n in range(up_to.bit_length()))}
    larger = sorted(count for count in counts if smallest <= count <= up_to)
    rows = [row("data", smallest)]
    rows += [
        found
        for parallel in STRATEGIES
        for count in larger
        if (parallel, count) != ("data", smallest) and count * ranks_each > 1
        if (found := row(parallel, count)).global_batch >= found.ranks
    ]
    floor = min_efficiency * baseline["samples_per_second"] / smallest
    efficient = [one for one in rows if one.samples_per_second / one.count >= floor]
    best = max(efficient, key=lambda one: one.samples_per_second, default=rows[0])
    return Prediction(rows, best, _assumptions(study, baseline, link, ranks_each))


def misses(prediction: Prediction, measured: list[Row], unit: str) -> list[str]:
    """Where a size was also run and the two disagree, the assumptions do not hold."""
    predicted_ms = {(row.parallel, row.count): row.step_ms for row in prediction.rows}
    return [
        f"{row.parallel} on {counted(row.count, unit)} took {row.step_ms:.1f} ms a step, against "
        f"{expected:.1f} predicted. Trust the larger sizes no better."
        for row in measured
        if (expected := predicted_ms.get((row.parallel, row.count)))
        and abs(expected - row.step_ms) > TOLERANCE * row.step_ms
    ]


def _speeds(report: dict[str, Any], passes: int, weight_bytes: int) -> Speeds:
    forward = [layer["forward_ms"] for layer in report["layers"]]
    backward = [layer["backward_ms"] for layer in report["layers"]]
    in_layers = passes * (sum(forward) + sum(backward))
    working = max(report["step_ms"] - report["communication_ms"], 1e-6)
    # Layers are timed in a pass of their own, whose hooks can make it slower than the step.
    scale = min(1.0, working / in_layers) / 1e3 / report["batch_size"]
    return Speeds(
        forward=[scale * milliseconds for milliseconds in forward],
        backward=[scale * milliseconds for milliseconds in backward],
        update=max(0.0, working - in_layers) / 1e3 / weight_bytes,
    )


def _assumptions(study: Study, baseline: dict[str, Any], link: Link, ranks_each: int) -> list[str]:
    unit = study.unit
    lines = [
        f"Each {unit} has a link of its own: {link}. The switches never limit it.",
        f"Each rank computes like those measured ({baseline['device'].upper()}, "
        f"{counted(baseline['threads'], 'thread')}, batch {baseline['batch_size']}), in time "
        "proportional to its share of the samples and weights.",
        "No rank lags, data is never waited for, and communication takes no time from computing.",
    ]
    if ranks_each > 1:
        lines.append(f"The {ranks_each} ranks of a node exchange with each other at no cost.")
    if not study.timing.global_batch:
        lines.append(f"The batch grows with the {unit}s. Check that training converges with it.")
    return lines
