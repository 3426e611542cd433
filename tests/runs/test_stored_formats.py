"""What format 1 stored still opens. Never rewrite format1/: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import hpcdl, hpcdl_json

STORED_AT = "/project/tiny"


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(Path(__file__).with_name("format1"), ".", dirs_exist_ok=True)
    record = Path("run/run.json")
    record.write_text(record.read_text().replace(STORED_AT, str(Path.cwd())))


@pytest.mark.slow
def test_a_stopped_run_is_explained_and_ends_like_an_unbroken_one():
    status = hpcdl_json("status", "run")
    assert (status["state"], status["attempts"]) == ("timeout", 1)
    assert status["progress"]["iteration"] == 1
    assert hpcdl_json("why", "run")["cause"] == "walltime"

    resumed = hpcdl("resume", "run", "--grace", 5, "--wait")
    assert "/project/old-venv/bin/python3 is gone" in resumed.stderr
    assert "Resuming at iteration 1" in hpcdl("logs", "run").stdout
    hpcdl("train", "--solver", "solver.yaml", "--run-dir", "unbroken")
    ours, unbroken = (hpcdl_json("status", run)["progress"] for run in ("run", "unbroken"))
    assert ours["test"]["loss"] == pytest.approx(unbroken["test"]["loss"], abs=1e-5)


@pytest.mark.parametrize("data", ["packed", "parts"])
def test_packed_data_is_whole(data):
    facts = json.loads(hpcdl("data", "info", data, "--json").stdout)
    assert (facts["shapes"], facts["labels"]) == ([[1, 4, 4]], {"0": 4, "1": 4})


def test_a_site_profile_means_the_same():
    flags = "--site site.yaml --gpus 2 --cores 4 --mem 8G --dry-run -- hostname"
    lines = hpcdl("submit", *flags.split()).stdout.splitlines()
    assert {"#$ -pe smp 4", "#$ -l gpu=2", "#$ -l mem=2G", "#$ -l tmpfs=10G"} <= set(lines)
