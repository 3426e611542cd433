"""The script that `submit` would queue. Nothing is written."""

from hpcdl.base.log import note, warn
from hpcdl.base.quoting import quote
from hpcdl.queueing import checks, preflight
from hpcdl.queueing.by_hand import unwritten_lines, without_secrets
from hpcdl.queueing.prepare import announce, prepare
from hpcdl.queueing.script import render_submission
from hpcdl.runs import catalog
from hpcdl.runs.packs import packer_in
from hpcdl.runs.request import Request
from hpcdl.schedulers.registry import scheduler_named


def dry_run(request: Request) -> str:
    """The job script. Nothing is written or queued."""
    prepared = prepare(request)
    folder = catalog.run_dir_for(request.run_dir, prepared.name, reserve=False)
    jobs, from_shell = without_secrets(prepared.placed(folder))
    first = next(iter(jobs.values()))
    scheduler_named(first.site.scheduler).check_path(folder.path)
    announce(first, len(jobs))
    if problem := checks.local_shortfall(first) or preflight.trainer_shortfall(first):
        warn(problem)
    preflight.note_skipped_checks(first)
    if not first.is_builtin:
        from hpcdl.queueing.import_check import check_imports

        check_imports(prepared.jobs, only_warns=True)  # it may be meant for another machine
    if first.request.trial:
        note("The script is the real job's. Only `submit` queues the trial before it.")
    written = jobs
    if first.request.pack and folder not in jobs:  # the script is that of its first packer
        from hpcdl.queueing.pack_plan import allocations_for, announce_packers, packer_for

        first, folder = packer_for(first, len(jobs)), packer_in(folder.path, 1)
        announce_packers(first, allocations_for(first, len(jobs)))
        written, jobs = {**jobs, folder: first}, {folder: first}
    if scheduler_named(first.site.scheduler).has_queue:
        note(f"To submit this script by hand, first run: mkdir -p {quote(folder.logs)}")
    after = []
    if first.request.after:
        from hpcdl.queueing.submit import waited_for  # late: it loads the whole monitor

        after = waited_for(first)
    unwritten = list(unwritten_lines(written, from_shell))
    return render_submission(folder, jobs, prepared.name, after, unwritten)
