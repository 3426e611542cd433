"""hpcdl's messages, through the logger `hpcdl`.

They go to stderr unless the caller has given that logger a handler or a level of its own.
"""

import sys
from functools import cache
from typing import TYPE_CHECKING

from hpcdl.base.secrets import without_passwords

if TYPE_CHECKING:
    import logging


def note(message: str) -> None:
    _logger().info(without_passwords(message), stacklevel=2)


def note_address(message: str) -> None:
    """For a URL of our own, which is of no use without its token."""
    _logger().info(message, stacklevel=2)


def warn(message: str) -> None:
    _logger().warning(without_passwords(message), stacklevel=2)


def error(message: str) -> None:
    _logger().error(without_passwords(message), stacklevel=2)


@cache
def _logger() -> "logging.Logger":
    import logging  # late: many commands have nothing to say

    class Stderr(logging.Handler):
        """Whichever stream sys.stderr is now: a progress bar or a notebook may replace it."""

        def emit(self, record: logging.LogRecord) -> None:
            label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            try:
                sys.stderr.write(f"{label}{record.getMessage()}\n")
                sys.stderr.flush()
            except OSError:  # a full disk or a closed pipe must not stop the work
                return

    logger = logging.getLogger("hpcdl")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(Stderr())
        logger.propagate = False
    return logger
