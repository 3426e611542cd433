"""The `hpcdl` command's first lines, before any other package is imported."""

import atexit
import os
import sys
from contextlib import suppress

from hpcdl.base.own_python import prefer_own_packages

# These may be ranks themselves, and a rank's packages are the user's to choose.
_COMPUTING = {"train", "test", "time", "features", "classify", "inspect", "convert", "doctor"}


def main() -> None:
    if _COMPUTING.isdisjoint(sys.argv[1:2]):
        prefer_own_packages()
    from hpcdl.cli import app

    try:
        app.main()
    except SystemExit as end:
        if not end.code and sys.argv[1:2] in (["status"], ["submit"]):
            atexit.register(_exit_at_once)
        raise


def _exit_at_once() -> None:
    """Python takes a tenth of these commands' time to take itself apart, and nothing needs that."""
    with suppress(OSError):  # which Python goes on to report
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
