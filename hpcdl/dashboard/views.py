"""What the page shows of a run, as JSON. The dashboard serves it, and a report embeds it."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hpcdl.base.errors import HpcdlError
from hpcdl.base.secrets import without
from hpcdl.base.text import strip_ansi
from hpcdl.monitor.explanations import explain_end
from hpcdl.monitor.progress import duration, facts, progress_of
from hpcdl.monitor.status import Status
from hpcdl.monitor.why import explain
from hpcdl.runs import following
from hpcdl.runs.attempts import AttemptEnd, read_ends
from hpcdl.runs.directory import RunDir
from hpcdl.runs.metrics import finite
from hpcdl.runs.record import read_job
from hpcdl.runs.summary import Summary

LOG_BYTES = 32 << 10
_LONGEST_SETTING = 200


def run_id(run: RunDir) -> str:
    """How the page names a run. No request holds a path."""
    return hashlib.sha256(os.fsencode(run.path)).hexdigest()[:16]


@dataclass
class RunView:
    status: Status
    summary: Summary

    def row(self) -> dict[str, Any]:
        """Small, because there may be thousands."""
        status, progress = self.status, progress_of(self.status, self.summary)
        shown = {
            "loss": (progress.train, "loss"),
            "accuracy": (progress.test, "accuracy"),
            "throughput": (progress.train, "samples_per_second"),
        }
        return {
            "id": run_id(status.run),
            "name": str(status.name),
            "folder": status.run.path.name,
            "sweep": " ".join(f"{k}={v}" for k, v in self.summary.sweep.items()),
            "state": status.state,
            "job": status.job_id or "",
            "created": finite(self.summary.created_at) or 0,
            "ranks": status.lease.ranks if status.lease else None,
            "attempts": status.attempts,
            "fraction": progress.fraction,
            "steps": progress.steps_text(),
            "left": duration(progress.seconds_left),
            **{key: values[name] for key, (values, name) in shown.items() if name in values},
        }

    def details(self) -> dict[str, Any]:
        run, secrets = self.status.run, _secrets(self.status.run)
        return {
            "facts": facts(self.status, progress_of(self.status, self.summary)),
            "why": without(secrets, self._why),
            "attempts": [_attempt(end, secrets) for end in _ends(run)],
            "settings": self._settings(),
            "log": without(secrets, _as_a_terminal_shows(following.log_tail(run, LOG_BYTES))),
        }

    @cached_property
    def _why(self) -> str:
        """Once for each status, because it may ask the scheduler."""
        run = self.status.run
        if not following.is_inside(run, run.setup_failure_file):  # `why` would quote it
            return "The run's logs are a link out of its directory, so they are not shown."
        try:
            return str(explain(self.status))
        except (HpcdlError, OSError) as error:
            return str(error)

    def _settings(self) -> dict[str, str]:
        summary, training = self.summary, self.summary.training
        values: dict[str, object] = {}
        if training:
            values |= {"parallel": training.parallel, "global_batch": training.global_batch}
            values |= training.solver
        values |= {"nodes": summary.resources.nodes, "gpus": summary.resources.gpus}
        values |= {**summary.sweep, "engine": summary.engine}
        if summary.command and not training:
            values["command"] = " ".join(summary.command)
        return {
            key: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_SETTING]
            for key, value in values.items()
            if value is not None
        }


def _ends(run: RunDir) -> list[AttemptEnd]:
    with suppress(HpcdlError):  # a damaged record
        return read_ends(run)
    return []


def _secrets(run: RunDir) -> list[str]:
    with suppress(HpcdlError):  # another user's run
        return read_job(run).possible_secrets
    return []


def _attempt(end: AttemptEnd, secrets: list[str]) -> dict[str, Any]:
    return {
        "number": end.attempt,
        "state": end.state,
        "ended": end.ended_at,
        "iterations": end.iterations,
        "summary": without(secrets, explain_end(end, None).summary),
    }


def _as_a_terminal_shows(log: str) -> str:
    """Without colour codes, and of a progress bar's many drawings only the last."""
    lines = strip_ansi(log).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).rstrip()
