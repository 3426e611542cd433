import csv
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hpcdl.api.reports import write_report as report
from hpcdl.base.errors import InputError
from tests.dashboard.samples import add, append, make_run
from tests.support import hpcdl


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_csv_has_every_record_of_every_run():
    first, second = make_run("a"), make_run("b", name='Zoë, "b"')
    add(first, 1, loss=9.0)
    add(first, 1, attempt=2, loss=-0.1234567890123)
    add(second, 5, "test", classes=[0.25, 0.75], name="own")
    append(second, '{"iteration": 6, ')
    assert hpcdl("report", "a", "b", "--output", "new/m.CSV").stdout == "new/m.CSV\n"
    assert [list(row.values()) for row in table("new/m.CSV")] == [
        ["a", "a", "2", "1", "train", "-0.1234567890123", "", "", ""],
        ["b", 'Zoë, "b"', "1", "5", "test", "", "own", "0.25", "0.75"],
    ]
    assert list(table("new/m.CSV")[0])[5:] == ["loss", "metric.name", "classes.0", "classes.1"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@SUM(A1)", "\tx", "\r=1", " =1", "\uff1d1"])
def test_a_formula_stays_text(text):
    add(make_run("a", name=text), 1, **{text: text})
    report(["a"], Path("m.csv"))
    (row,) = table("m.csv")
    assert row["name"] == row[f"'{text}"] == f"'{text}"


def test_tensorboard_reads_the_events_and_a_second_export_replaces_them():
    runs = [make_run("x/same"), make_run("y/same")]
    for number in (1, 2):
        add(runs[0], number, loss=1 / number, time=100 + number)
        add(runs[0], number, "test", accuracy=0.75, loss=None)
        report([str(run.path) for run in runs], tensorboard=Path("events"))
    empty, events = sorted(
        (EventAccumulator(str(folder)).Reload() for folder in Path("events").iterdir()),
        key=lambda each: len(each.Tags()["scalars"]),
    )
    assert empty.Tags()["scalars"] == []
    assert set(events.Tags()["scalars"]) == {"train/loss", "test/accuracy"}
    points = [(each.step, each.value, each.wall_time) for each in events.Scalars("train/loss")]
    assert points == [(1, 1.0, 101), (2, 0.5, 102)]
    assert not Path("report.html").exists()


def test_mistakes_get_one_message(monkeypatch, capsys):
    make_run("a")
    Path("folder.csv").mkdir()
    Path("file").touch()
    mistakes = {
        "a.pdf": r"end the name in \.html",
        "folder.csv": "is a folder",
        "file/a.csv": "cannot",
    }
    for output, message in mistakes.items():
        with pytest.raises(InputError, match=message):
            report(["a"], Path(output))
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        report(["a"], tensorboard=Path("events"))
    report(["a"], Path("empty.csv"))
    assert "no metrics" in capsys.readouterr().err


def test_two_records_for_one_iteration_both_reach_the_csv_tensorboard_and_status():
    run = make_run("a")
    for number in range(22):
        add(run, number, loss=1.5)
        add(run, number, grad_norm=2.5)
    report(["a"], Path("m.csv"), tensorboard=Path("events"))
    assert len(table("m.csv")) == 44
    events = EventAccumulator("events/a").Reload()
    assert [len(events.Scalars(f"train/{name}")) for name in ("loss", "grad_norm")] == [22, 22]
    assert "loss 1.5, grad_norm 2.5" in hpcdl("status", "a").stdout
