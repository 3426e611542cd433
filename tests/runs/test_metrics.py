import pytest

from hpcdl.base.errors import HpcdlError
from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir


def test_cut_lines_are_skipped_and_repeated_iterations_count_once(tmp_path):
    run = RunDir(tmp_path)
    assert metrics.read(run) == []
    metrics.append(run, {"attempt": 1, "iteration": 2, "phase": "train", "loss": 1.0})
    metrics.append(run, {"attempt": 1, "iteration": 1, "phase": "test", "loss": float("nan")})
    with run.metrics_file.open("ab") as file:
        file.write(b'[]\n\0\xff\n{"attempt": 1, "itera')
    metrics.append(run, {"attempt": 2, "iteration": 2, "phase": "train", "loss": 0.5})
    assert [(r["attempt"], r["loss"]) for r in metrics.read(run)] == [(1, None), (2, 0.5)]


def test_a_scripts_own_phases_do_not_hide_each_other(tmp_path):
    run = RunDir(tmp_path)
    for phase in ("validation", "test", "train"):
        metrics.append(run, {"iteration": 5, "phase": phase})
    assert [record["phase"] for record in metrics.read(run)] == ["train", "test", "validation"]


def test_a_full_disk_is_named(tmp_path):
    run = RunDir(tmp_path)
    run.metrics_file.symlink_to("/dev/full")
    with pytest.raises(HpcdlError, match="No space left"):
        metrics.append(run, {"iteration": 1, "phase": "train"})
