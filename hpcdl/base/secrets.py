"""Keeping secrets out of text that is shown. In files they are kept by being private."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import TextIO

HIDDEN = "***"
SHORTEST_SECRET = 8  # shorter values are words and numbers, which any text may hold by chance

_PASSWORD = r"(://[^/\s@:]*:)[^/\s]+(?=@)"
_BUCKET_KEY = r"\b((?:s3a?|gs|gcs)://[^/\s@:]+:)\S+(?=@)"  # it may hold a slash
_PARAMETER = (
    r"([?&;][\w.-]{0,64}(?:token|sig|signature|secret|password|key|credential|delegation)=)"
    r"[^\s&;'\"]+"
)
_SECRET_NAME = (
    r"secret|passw(or)?d|passphrase|credential|(api|access|account|private)[_.-]?key"
    r"|(token|(^|[_.-])(key|pass|pat|auth))$"
)


def without_passwords(text: str) -> str:
    """With the passwords and tokens of its URLs hidden."""
    if "://" in text:
        for pattern in (_BUCKET_KEY, _PASSWORD, _PARAMETER):
            text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    return text


def looks_secret(name: str, value: str) -> bool:
    """A guess, for the few places that must show other values and cannot be private."""
    return bool(re.search(_SECRET_NAME, name, re.IGNORECASE)) or without_passwords(value) != value


def shown_value(name: str, value: str) -> str:
    return HIDDEN if looks_secret(name, value) else value


def shown_command(command: Sequence[str]) -> list[str]:
    """The program and its script or module, with dots for the rest."""
    kept = 1
    if command and re.fullmatch(r"python[\d.]*|bash|sh", PurePath(command[0]).name):
        while kept < len(command) and re.fullmatch(r"-[uOBsEIm]+", command[kept]):
            kept += 1
        kept += kept < len(command) and not command[kept].startswith("-")
    words = [word if re.fullmatch(r"[\w./+-]+", word) else "..." for word in command[:kept]]
    return words + ["..."] * (len(command) > kept and words[-1] != "...")


def possible_secrets(command: Sequence[str], variables: Iterable[str]) -> list[str]:
    """Those values and arguments that could be keys or passwords, the longest first."""
    arguments = [
        word.partition("=")[2] if re.match(r"-|[\w.]+=[^=]", word) else word
        for word in command[len([word for word in shown_command(command) if word != "..."]) :]
    ]
    is_path_or_number = re.compile(r"[.~]*/[^+=]*|[\w./-]+\.\w{1,5}|[\d.eE+-]{1,12}").fullmatch
    lines = {line.strip() for text in (*variables, *arguments) for line in text.splitlines()}
    found = (text for text in lines if len(text) >= SHORTEST_SECRET and not is_path_or_number(text))
    return sorted(found, key=len, reverse=True)


def without(secrets: Iterable[str], text: str) -> str:
    """For what a job printed: a usage message or a traceback repeats what it was given."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return without_passwords(text)


def keep_private(stream: TextIO) -> None:
    """If the shell has sent this stream to a file, take other users' access to it away."""
    with suppress(OSError):
        if stat.S_ISREG(mode := os.fstat(stream.fileno()).st_mode):
            os.fchmod(stream.fileno(), stat.S_IMODE(mode) & 0o700)
