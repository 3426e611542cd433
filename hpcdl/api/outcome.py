"""How ranks that ran in the foreground ended."""

from dataclasses import dataclass

from hpcdl.base.errors import EXIT_BAD_INPUT, EXIT_CONTINUE, EXIT_FAILED, HpcdlError
from hpcdl.monitor.explanations import Explanation, explain_end
from hpcdl.runs.attempts import AttemptEnd, State
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job


@dataclass(frozen=True)
class Outcome:
    run: RunDir | None  # None if nothing was kept, or another rank keeps it
    state: State
    exit_code: int  # the command's
    explanation: Explanation | None = None  # None where a rank has already said what there is

    @classmethod
    def of(cls, end: AttemptEnd, job: Job, run: RunDir | None) -> "Outcome":
        if end.state == "completed":
            return cls(run, end.state, 0)
        if job.is_builtin and end.exit_code == EXIT_BAD_INPUT:
            return cls(run, end.state, EXIT_BAD_INPUT)
        code = EXIT_CONTINUE if end.resumable else EXIT_FAILED
        return cls(run, end.state, code, explain_end(end, run))


class RanksFailedError(HpcdlError):
    """The ranks that were to give a result did not."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(str(outcome.explanation or detail))
        self.outcome, self.exit_code = outcome, outcome.exit_code
