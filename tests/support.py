"""What many tests need: the command, the reference files, and what may be missing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
HPCDL = [sys.executable, "-m", "hpcdl"]


def require(condition, reason):
    """Skip on a laptop that lacks something; in CI, where it is installed, fail."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def hpcdl(*arguments, status=0, env=None, **options):
    """Run the command as a user would, and check its exit status unless that is None."""
    done = subprocess.run(
        [*HPCDL, *map(str, arguments)],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done
