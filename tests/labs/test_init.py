import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from hpcdl.config.lookup import find_model
from tests.support import ROOT, hpcdl


def files_in(folder):
    found = (path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in found if path.is_file()}


def test_a_second_init_restores_what_is_missing_and_overwrites_nothing():
    hpcdl("init", "a b/c")
    models = Path("a b/c/models/lenet")
    (models / "lenet.prototxt").write_text("mine")
    (models / "lenet_solver.yaml").unlink()
    (models / "lenet_deploy.prototxt").unlink()
    (models / "lenet_deploy.prototxt").symlink_to("elsewhere")
    assert "Copied 1 file to" in hpcdl("init", "a b/c").stdout
    assert (models / "lenet.prototxt").read_text() == "mine"
    assert "net: lenet" in (models / "lenet_solver.yaml").read_text()
    assert os.readlink(models / "lenet_deploy.prototxt") == "elsewhere"
    assert not (models / "elsewhere").exists()


def test_every_link_in_the_copy_leads_somewhere():
    hpcdl("init", ".")
    links = [
        (page, target)
        for page in Path().rglob("*.md")
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert len(links) > 50
    assert not [(page, target) for page, target in links if not (page.parent / target).exists()]


def test_a_file_in_the_way_is_named():
    Path("notes").write_text("mine")
    assert "cannot use notes" in hpcdl("init", "notes", status=2).stderr
    assert Path("notes").read_text() == "mine"


def test_a_copied_solver_reads_the_net_beside_it():
    hpcdl("init", ".")
    found = find_model("lenet", beside=Path("models/lenet/lenet_solver.yaml"))
    assert found == Path("models/lenet/lenet.prototxt").absolute()


def test_init_works_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("installed")
    Path("installed/hpcdl/_bundled/docs/marker.md").touch()
    hpcdl("init", "copy", env={"PYTHONPATH": str(tmp_path / "installed")})
    assert Path("copy/docs/marker.md").exists()
    for folder in ("labs", "models", "hostfiles"):
        assert files_in(f"copy/{folder}") == files_in(ROOT / folder)
