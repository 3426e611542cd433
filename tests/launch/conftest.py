import subprocess

import pytest

from tests.support import HPCDL


@pytest.fixture
def start():
    """Start hpcdl in the background; whatever is left is killed at the end."""
    started = []

    def start(*arguments, **options):
        options.setdefault("stderr", subprocess.DEVNULL)
        started.append(subprocess.Popen([*HPCDL, *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
