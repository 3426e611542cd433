"""`resume` as earlier programs call it."""

from typing import Any

from hpcdl.moved import forwarder
from hpcdl.queueing import resume as queueing
from hpcdl.runs.directory import RunDir

__getattr__ = forwarder("jobs.resume")


def resume(run: RunDir, changes: dict[str, Any], preflight: object = None) -> None:
    """`preflight` is not needed: the trainer's checks are always made."""
    queueing.resume(run, changes)
