from pathlib import Path

import pytest

from tests.support import hpcdl


@pytest.fixture
def cancelling():
    """For a test whose job would go on for long."""
    yield
    if Path("run/run.json").exists():
        hpcdl("cancel", "run", status=None)
