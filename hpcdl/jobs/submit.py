"""`submit` as earlier programs call it."""

from hpcdl.moved import forwarder
from hpcdl.queueing import submit as queueing
from hpcdl.runs.directory import RunDir
from hpcdl.runs.request import Request

__getattr__ = forwarder("jobs.submit")


def submit(request: Request, preflight: object = None) -> tuple[RunDir, list[RunDir]]:
    """`preflight` is not needed: the trainer's checks are always made."""
    return queueing.submit(request)
