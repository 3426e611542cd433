"""What many tests need: the command, the reference files, and what may be missing."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
SCRIPTS = ROOT / "tests" / "scripts"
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


def hpcdl_json(*arguments, **options):
    """The JSON that a command prints; `--json` goes before any `--`."""
    return json.loads(hpcdl(arguments[0], "--json", *arguments[1:], **options).stdout)


def eventually(condition, seconds=90):
    """Wait for something that another process will do, and return it."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.05)
    return result
