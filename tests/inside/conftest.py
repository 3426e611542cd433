import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import hpcdl


@pytest.fixture(scope="session")
def other_venv(tmp_path_factory):
    """Our libraries and no hpcdl, since the .pth files in a folder that a .pth names are unread."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    found = subprocess.run(
        [folder / "bin/python", "-c", "import hpcdl.walltime"], cwd="/", stderr=subprocess.DEVNULL
    )
    assert found.returncode
    return folder


@pytest.fixture
def cancelling():
    """For a test whose job would go on for long."""
    yield
    if Path("run/run.json").exists():
        hpcdl("cancel", "run", status=None)
