"""Where a packed sweep keeps its packers.

A packer is a run, in packs/N, whose command works through the sweep's runs. Those have no job of
their own, so whatever concerns the queue is asked of the packers.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.runs.directory import RunDir
from hpcdl.runs.submissions import read_submission

_FOLDER = "packs"


def packer_in(sweep: Path, number: int) -> RunDir:
    return RunDir(sweep / _FOLDER / str(number))


def packers_in(sweep: Path) -> list[RunDir]:
    numbers = (int(path.name) for path in (sweep / _FOLDER).glob("*") if path.name.isdecimal())
    return [packer for n in sorted(numbers) if (packer := packer_in(sweep, n)).exists()]


def sweep_of_packer(run: RunDir) -> RunDir | None:
    sweep = RunDir(run.path.parent.parent)
    return sweep if run.path.parent.name == _FOLDER and sweep.sweep_file.exists() else None


def is_packed(run: RunDir) -> bool:
    with suppress(HpcdlError):
        return bool((submission := read_submission(run)) and submission.is_packed)
    return False


def packers_of(runs: Iterable[RunDir]) -> list[RunDir]:
    sweeps = dict.fromkeys(run.path.parent for run in runs if is_packed(run))
    return [packer for sweep in sweeps for packer in packers_in(sweep)]


def job_owners(runs: Iterable[RunDir]) -> list[RunDir]:
    """The runs, with packers in place of those that are packed."""
    runs = list(runs)
    return [*(run for run in runs if not is_packed(run)), *packers_of(runs)]
