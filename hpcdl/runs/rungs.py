"""--halving's shared record: what each run of a sweep had reached at each rung.

It is the empty file rungs/STEP/RUN=VALUE in the sweep's folder, so one listing reads a rung.
"""

import os
from contextlib import suppress

from hpcdl.runs.directory import RunDir


def reach_rung(run: RunDir, step: int, value: float) -> dict[str, float] | None:
    """Every run's value there, this one's included. None if an earlier attempt has passed it."""
    folder = run.path.parent / "rungs" / str(step)
    folder.mkdir(parents=True, exist_ok=True)
    values = {}
    for name in os.listdir(folder):
        with suppress(ValueError):  # a file manager's, perhaps
            values[name.rpartition("=")[0]] = float(name.rpartition("=")[2])
    if run.path.name in values:
        return None
    (folder / f"{run.path.name}={value!r}").touch()
    return values | {run.path.name: value}
