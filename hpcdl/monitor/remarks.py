"""What is worth knowing about a run whatever its state: doubts about its result, and restarts."""

from dataclasses import replace

from hpcdl.monitor.explanations import Explanation, explain_end
from hpcdl.runs.attempts import read_ends
from hpcdl.runs.directory import RunDir
from hpcdl.runs.submissions import Submission
from hpcdl.runs.warnings import read_warnings


def with_remarks(explanation: Explanation, run: RunDir, job: Submission | None) -> Explanation:
    ends = (end for end in read_ends(run) if end.attempt >= (job.counted_from if job else 1))
    restarts = tuple(
        f"Restarted in place after attempt {end.attempt}: {explain_end(end, None).summary}"
        for end in ends
        if end.restarted
    )
    return replace(explanation, warnings=tuple(read_warnings(run).values()), restarts=restarts)
