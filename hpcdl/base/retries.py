"""Trying again after a network failure that may pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from hpcdl.base.log import warn

WAITS_SECONDS = (0.5, 2.0, 8.0)

T = TypeVar("T")


class PassingError(Exception):
    """Another try may succeed. The message is the reason."""


def retried(attempt: Callable[[], T], name: str) -> T:
    """`attempt()`, called again after each PassingError. The last one is raised."""
    for wait_seconds in WAITS_SECONDS:
        try:
            return attempt()
        except PassingError as error:
            warn(f"{name}: {error}; trying again in {wait_seconds:g} s")
            time.sleep(wait_seconds)
    return attempt()
