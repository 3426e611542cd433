"""How many parts of a data set may be open at once."""

import resource
from contextlib import suppress

_FILES_PER_PART = 3  # its own, its map's, and the lock on a staged copy
_SETS = 2  # training and test
_OTHER_FILES = 512  # sockets, libraries and logs


def room_for(parts: int) -> int:
    """Raises the soft limit on open files as far as these need, and the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OTHER_FILES + _SETS * _FILES_PER_PART * parts
    if soft == resource.RLIM_INFINITY:
        return parts
    if soft < wanted:
        with suppress(OSError, ValueError):
            raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return max(min(parts, (soft - _OTHER_FILES) // (_SETS * _FILES_PER_PART)), 2)
