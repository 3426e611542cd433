"""Picking a submission's job out of a user's live jobs, where its id was lost."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from hpcdl.base.errors import HpcdlError
from hpcdl.runs.directory import RunDir
from hpcdl.runs.files import read_typed
from hpcdl.runs.submissions import Submission
from hpcdl.schedulers.job_ids import number_of


class Candidate(NamedTuple):
    job_id: str
    tag: str | None  # a site's wrapper may have removed it
    is_of_folder: bool


def choose_job(jobs: Iterable[Candidate], tag: str | None, folder: RunDir) -> str | None:
    """The oldest that fits: a run's spare jobs come after its own."""
    oldest_first = sorted(jobs, key=lambda job: number_of(job.job_id))
    of_folder = [job for job in oldest_first if job.is_of_folder]
    if tag is None:
        return next((job.job_id for job in of_folder), None)
    taken = _numbers_of_other_submissions(tag, folder)
    tagged = [job for job in oldest_first if job.tag == tag]
    untagged = [job for job in of_folder if not job.tag and number_of(job.job_id) not in taken]
    return next((job.job_id for job in tagged + untagged), None)


def _numbers_of_other_submissions(tag: str, folder: RunDir) -> set[int]:
    """Spare jobs have no tag, and neither has one that was queued by hand."""
    job_ids = []
    for file in (folder.submission_file, *folder.submissions.glob("*.json")):
        with suppress(HpcdlError):
            if other := read_typed(file, Submission):
                job_ids += other.earlier_job_ids + other.job_ids * (other.tag != tag)
    return set(map(number_of, job_ids))
