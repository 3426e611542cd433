"""Starting ranks on behalf of a command, and reporting how they ended."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hpcdl.base.errors import EXIT_BAD_INPUT
from hpcdl.base.log import note

if TYPE_CHECKING:
    from hpcdl.runs.attempts import AttemptEnd
    from hpcdl.runs.directory import RunDir


def start_ranks(
    command: list[str],
    *,
    ranks: int | None,
    gpu: str | None,
    hostfile: Path | None = None,
    engine: str = "auto",
) -> None:
    """Run hpcdl's own ranks to their end, with their output on stderr. Exits if one fails."""
    from hpcdl.api.foreground import run_unrecorded, spec_here
    from hpcdl.runs.request import Request

    request = Request(command=command, gpu=gpu, cpu=gpu is None, engine=engine)
    request.hostfile = str(hostfile) if hostfile else None
    end = run_unrecorded(spec_here(request, ranks=ranks))
    exit_unless_completed(end, None, is_builtin=True)


def exit_unless_completed(end: "AttemptEnd", run: "RunDir | None", *, is_builtin: bool) -> None:
    from hpcdl.launch.attempt import exit_status
    from hpcdl.monitor.wording import explain_end

    if is_builtin and end.exit_code == EXIT_BAD_INPUT:
        sys.exit(EXIT_BAD_INPUT)  # the rank has said what is wrong
    if status := exit_status(end):
        note(f"{'' if end.resumable else 'error: '}{explain_end(end, run)}")
        sys.exit(status)
