"""The wheel, used away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import ROOT, hpcdl


def test_the_wheel_has_its_templates_models_and_sample():
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("hpcdl-*.whl"))) as wheel:
        wheel.extractall("installed")
    installed = {"PYTHONPATH": str(Path("installed").absolute())}
    solver = ["--solver", "lenet_solver.yaml"]
    script = hpcdl("submit", "--site", "local", *solver, "--dry-run", env=installed).stdout
    assert script.startswith("#!/bin/bash")
    done = hpcdl("train", *solver, "--set", "max_iter=5", "--run-dir", "run", env=installed)
    assert "accuracy" in done.stdout
    assert str(ROOT / "models") not in Path("run/run.json").read_text()
    assert "installed/hpcdl/_bundled/models" in Path("run/run.json").read_text()
