"""hpcdl for Python programs: each command is one of these functions. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpcdl.api.foreground import run as run
    from hpcdl.api.foreground import train as train
    from hpcdl.api.inside import shell as shell
    from hpcdl.api.inside import stacks as stacks
    from hpcdl.api.inside import usage as usage
    from hpcdl.api.inside import usage_all as usage_all
    from hpcdl.api.jobs import JobHandle as JobHandle
    from hpcdl.api.jobs import cancel as cancel
    from hpcdl.api.jobs import cancel_all as cancel_all
    from hpcdl.api.jobs import clean as clean
    from hpcdl.api.jobs import fetch as fetch
    from hpcdl.api.jobs import logs as logs
    from hpcdl.api.jobs import request_like as request_like
    from hpcdl.api.jobs import resume as resume
    from hpcdl.api.jobs import resume_sweep as resume_sweep
    from hpcdl.api.jobs import status as status
    from hpcdl.api.jobs import status_all as status_all
    from hpcdl.api.jobs import stream_logs as stream_logs
    from hpcdl.api.jobs import submit as submit
    from hpcdl.api.jobs import submit_sweep as submit_sweep
    from hpcdl.api.jobs import wait as wait
    from hpcdl.api.jobs import wait_all as wait_all
    from hpcdl.api.jobs import why as why
    from hpcdl.api.leaderboard import Leaderboard as Leaderboard
    from hpcdl.api.leaderboard import best as best
    from hpcdl.api.measuring import features as features
    from hpcdl.api.measuring import test as test
    from hpcdl.api.measuring import time as time
    from hpcdl.api.nets import Layer as Layer
    from hpcdl.api.nets import load_net as load_net
    from hpcdl.api.nets import register_layer as register_layer
    from hpcdl.api.outcome import Outcome as Outcome
    from hpcdl.api.outcome import RanksFailedError as RanksFailedError
    from hpcdl.base.errors import HpcdlError as HpcdlError
    from hpcdl.base.errors import InputError as InputError
    from hpcdl.monitor.explanations import Explanation as Explanation
    from hpcdl.monitor.status import Status as Status
    from hpcdl.queueing.dry_run import dry_run as dry_run
    from hpcdl.rank.metrics import log as log
    from hpcdl.runs.request import Request as Request

# Loaded on first use: most programs need no torch, and every command must start quickly.
_MODULES = {
    "api.jobs": "JobHandle submit submit_sweep resume resume_sweep status status_all "
    "wait wait_all logs stream_logs why cancel cancel_all request_like clean fetch",
    "api.foreground": "run train",
    "api.inside": "usage usage_all stacks shell",
    "api.leaderboard": "best Leaderboard",
    "api.measuring": "time test features",
    "api.nets": "Layer load_net register_layer",
    "api.outcome": "Outcome RanksFailedError",
    "base.errors": "HpcdlError InputError",
    "monitor.explanations": "Explanation",
    "monitor.status": "Status",
    "queueing.dry_run": "dry_run",
    "rank.metrics": "log",
    "runs.request": "Request",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"hpcdl has no attribute {name!r}")
    return getattr(import_module(f"hpcdl.{_HOMES[name]}"), name)
