"""Signs that a user's command got further in an attempt: its metrics, and the files it wrote."""

import os
import re
from contextlib import suppress

from hpcdl.launch.context import Context
from hpcdl.launch.new_files import files_since
from hpcdl.runs.directory import RunDir

SAVED_MIB = 0.25  # written to a disk, wherever that was

_LOG = re.compile(r"\.(log|out|err|csv|pyc|wandb)$|tfevents|/wandb/|/\.?[\w.-]+\.[oe]\d+$")
_OWN = re.compile(
    r"(attempts|leases|submissions|requests|followers|after)/|logs/unfinished|\.|x\d+\.hosts$|"
    r"(run|job|summary|usage|metrics|warnings|stage|cancelled)\.(jsonl?|sh)$"
)


def has_saved(context: Context, run: RunDir, since: float, stored_mib: float) -> bool:
    """In the run's folder, the working folder, or a place that the command names."""
    if stored_mib >= SAVED_MIB:
        return True
    job, own = context.job, os.path.realpath(run.path) + os.sep
    words = [*job.command[1:], *job.request.env.values()]
    named = [os.path.join(job.cwd, word.rpartition("=")[2]) for word in words if len(word) < 1024]
    for path in filter(os.path.isfile, named):
        with suppress(OSError):
            if os.path.getmtime(path) >= since and not _LOG.search(path):
                return True
    folders = [str(run.path), context.slice.cwd, *filter(os.path.isdir, named)]
    return any(
        not _LOG.search(path) and not (path.startswith(own) and _OWN.match(path[len(own) :]))
        for path in files_since(folders, since)
    )
