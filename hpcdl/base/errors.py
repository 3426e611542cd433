"""The failures a user is told about in one message, and the exit codes that go with them."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hpcdl.base import log
from hpcdl.base.secrets import without_passwords

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_CONTINUE = 75  # EX_TEMPFAIL: stopped early with a snapshot
EXIT_INTERRUPTED = 130  # as a shell reports Ctrl-C


class HpcdlError(Exception):
    """The job or the work failed. The message gives the cause and the fix."""

    exit_code = EXIT_FAILED
    is_reported = False  # by another process, whose words the user has seen

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_passwords(one) if isinstance(one, str) else one for one in args))


class InputError(HpcdlError):
    """Bad usage or input. The message names the file, line or flag, and the fix."""

    exit_code = EXIT_BAD_INPUT


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice or, failing that, lists them."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    if close := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return f"Choose from: {', '.join(by_lower_case.values()) or '(there are none)'}."


@contextmanager
def reported_errors() -> Iterator[None]:
    """Around a program's main: a failure becomes one message and its exit code."""
    try:
        yield
    except BrokenPipeError:  # `hpcdl logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_FAILED)
    except Exception as error:
        if os.environ.get("HPCDL_DEBUG"):
            raise
        if isinstance(error, ModuleNotFoundError):
            from hpcdl.base.install import explain_import_error

            error = explain_import_error(error)
        if isinstance(error, HpcdlError):
            if not error.is_reported:
                log.error(str(error))
            sys.exit(error.exit_code)
        log.error(f"{type(error).__name__}: {error} (--debug shows the traceback)")
        sys.exit(EXIT_FAILED)
