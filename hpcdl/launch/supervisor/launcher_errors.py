"""Finding the reason among all that a launcher prints when it fails."""

import re
from collections.abc import Iterable, Sequence

MAX_REASON_CHARACTERS = 400

_RULE = re.compile(r"[-=*]{20,}")  # Open MPI's messages stand between two of these
_HYDRA_PREFIX = re.compile(r"^\[(mpiexec|proxy|bstrap)\S*\] (\w+ \(\S+\): )?")
_NOISE = re.compile(r"(?i)^(\S+: )?warning\b|^$")
_COMPLAINT = re.compile(
    r"(?i)error|fail|cannot|can't|could not|unable|not found|no such|no route|denied|refused|"
    r"invalid|illegal|unknown|unrecognized|not a |timed out|unreachable"
)
# These only tell that something else has failed.
_CONSEQUENCE = re.compile(
    r"Exited with exit code|Terminating (job step|StepId)|[OP]RTE_ERROR_LOG|PMIX ERROR|"
    r"\*\*\* |Job step aborted"
)
_INIT_FAILED = re.compile(r"error (occurred )?in (P?MPI|internal)_Init")


def launcher_reason(lines: Iterable[str]) -> str:
    """The first complaint. What follows it is advice, apologies, or another program's echo."""
    plain, banners = _split(lines)
    complaints = [
        line for line in plain if _COMPLAINT.search(line) and not _CONSEQUENCE.search(line)
    ]
    reason = next(iter([*complaints, *banners, *plain]), "")
    return re.sub("^[Ee]rror: ", "", reason)[:MAX_REASON_CHARACTERS]


def mpi_start_failure(stderr: Sequence[str]) -> str:
    """Why MPI could not start inside a rank; empty if that is not what happened."""
    fatal = [n for n, line in enumerate(stderr) if _INIT_FAILED.search(line)]
    if not fatal:
        return ""
    stack = [line for line in stderr[fatal[0] :] if re.match(r"\w+\(\d+\)\.*: +\S", line)]
    return next(iter([*stack[-1:], *_split(stderr)[1], stderr[fatal[0]]]))[:MAX_REASON_CHARACTERS]


def _split(lines: Iterable[str]) -> tuple[list[str], list[str]]:
    """The lines that stand alone, and the banners. A traceback counts as its last line."""
    plain, banners = list[str](), list[str]()
    banner: list[str] | None = None
    in_traceback = False
    for line in lines:
        text = line.strip()
        if _RULE.fullmatch(text):
            banners += [] if banner is None else [_gist(banner)]
            banner = [] if banner is None else None
        elif banner is not None:
            banner.append(line)
        elif text.startswith("Traceback (most recent") or (in_traceback and line[:1].isspace()):
            in_traceback = True
        else:
            in_traceback = False
            plain.append(_HYDRA_PREFIX.sub("", text))
    banners += [_gist(banner)] if banner else []
    return [t for t in plain if not _NOISE.match(t)], [t for t in banners if not _NOISE.match(t)]


def _gist(banner: list[str]) -> str:
    """Its first paragraph, and the `Name: value` lines that say what it is about."""
    first, _, rest = "\n".join(banner).strip().partition("\n\n")
    facts = re.findall(r"(?m)^ *((?:\w+ ){0,2}\w+: +\S.*)", rest)
    return " ".join(" ".join([first, "; ".join(facts)]).split())
