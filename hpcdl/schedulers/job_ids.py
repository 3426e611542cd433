"""Finding a job's id in all that a site's wrapper prints around it."""

import re
from collections.abc import Sequence

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LABEL = r"(?i:job[ _-]?(?:id|number)?|\bid)[ :=#<]+(?:is )?|(?:: |\.\.\. ?)"


def announced_ids(said: str, sentences: Sequence[str]) -> list[str]:
    """Those in the submit program's own words, wherever they stand."""
    text = _plain(said)
    found = [match for sentence in sentences for match in re.finditer(sentence, text)]
    return [";".join(filter(None, match.groups())) for match in found]


def bare_ids(said: str, shape: str) -> list[str]:
    """Those on a line of their own. A balance or a year looks the same."""
    return re.findall(rf"(?m)^[ \t]*{shape}[ \t]*$", _plain(said))


def labelled_ids(said: str, shape: str) -> list[str]:
    """As in `Job ID: 41`, or after a wrapper's unfinished line. These are only guesses."""
    return re.findall(rf"(?m)(?:{_LABEL}){shape}(?=[.,>)]?(?:\s|$))", _plain(said))


def number_of(job_id: str) -> int:
    return int(re.split(r"\D", job_id)[0])


def _plain(said: str) -> str:
    return _COLOUR.sub("", said).replace("\r", "\n")
