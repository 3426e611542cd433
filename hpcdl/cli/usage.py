"""`hpcdl usage`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from hpcdl import api
from hpcdl.base.log import note
from hpcdl.base.units import duration, format_bytes
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns

if TYPE_CHECKING:
    from hpcdl.monitor.usage import Usage


@click.command("usage")
@options.runs_or_newest
@options.as_json
def command(runs: tuple[str, ...], as_json: bool) -> None:
    """Show what runs used, and what to ask for next time.

    With no RUN, it takes the newest run here.

    \b
    Example:
      hpcdl usage lenet
    """
    found = api.usage_all(runs)
    is_one = len(runs) == len(found) == 1
    if as_json:
        print(json.dumps(_to_json(found[0]) if is_one else [_to_json(one) for one in found]))
    elif not is_one:
        header = ("NAME", "STATE", "TIME", "MEMORY", "CORES", "GPU", "FINDINGS", "NEXT TIME")
        print_columns([header, *map(_row, found)])
    elif found[0].lines:
        _print_one(found[0])
    else:
        note(f"{found[0].name} is {found[0].state}, and has used nothing yet.")


def _to_json(usage: "Usage") -> dict[str, Any]:
    return {key: value for key, value in asdict(usage).items() if key != "lines"}


def _print_one(usage: "Usage") -> None:
    rows = list(usage.lines)
    for gpu in usage.gpus:
        busy = "use unknown" if gpu.busy_percent is None else f"{gpu.busy_percent:.0f}% busy"
        memory = f"{_size(gpu.peak_memory_mib)} of {_size(gpu.total_memory_mib)}"
        watts = "" if gpu.watts is None else f", {gpu.watts:.0f} W"
        rows.append((f"  {gpu.node}:{gpu.index}", f"{busy}, {memory}{watts}"))
    if usage.peak_memory_mib is not None:
        rows.append(("I/O", f"{_size(usage.read_mib)} read, {_size(usage.written_mib)} written"))
    print_columns(rows)
    last = f"Next time: {usage.flags}" if usage.flags else "Too little was measured to judge."
    print("", *(finding.text for finding in usage.findings), last, sep="\n")


def _row(usage: "Usage") -> list[object]:
    busy = [gpu.busy_percent for gpu in usage.gpus if gpu.busy_percent is not None]
    cells = [
        duration(usage.elapsed_seconds),
        _size(usage.peak_memory_mib),
        "-" if usage.cores_used is None else f"{usage.cores_used:.2f}",
        f"{sum(busy) / len(busy):.0f}%" if busy else "-",
        ",".join(finding.kind for finding in usage.findings) or "-",
    ]
    return [usage.name, usage.state, *(cell.replace(" ", "") for cell in cells), usage.flags or "-"]


def _size(mib: float | None) -> str:
    return "-" if mib is None else format_bytes(mib * 2**20)
