import json
import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.dashboard.board import Board
from hpcdl.dashboard.curves import MOST_POINTS, History
from hpcdl.monitor.progress import MOST_METRICS
from hpcdl.runs import following, metrics
from hpcdl.runs.directory import RunDir
from tests.dashboard.samples import add, add_steps, append, make_run


def curves(history):
    while history.read_on():
        pass
    found = history.curves()
    json.dumps(found, allow_nan=False)
    return {f"{curve['phase']}/{curve['metric']}": curve for curve in found}


@pytest.mark.slow
def test_a_million_lines_are_read_once_in_blocks_and_sent_small(monkeypatch):
    run = make_run("long")
    line = '{"iteration": %d, "phase": "train", "loss": %.1f}\n'
    append(run, "".join(line % (n, 99 if n == 654_321 else 1) for n in range(1, 1_000_001)))
    parsed, decode = [0], metrics._decode

    def counting(line):
        record = decode(line)
        parsed[0] += 1
        return record

    monkeypatch.setattr(metrics, "_decode", counting)
    board, reply = Board(lambda: [run]), {"read": 0}
    while reply["read"] < 1:
        before, reply = parsed[0], board.curves(run)
        assert 0 < parsed[0] - before < 90_000
        assert len(json.dumps(reply)) < 60_000
    loss = reply["curves"][0]
    assert len(loss["value"]) <= MOST_POINTS
    assert (loss["iteration"][-1], max(loss["high"]), min(loss["low"])) == (1_000_000, 99, 1)

    assert board.curves(run, reply["version"]) is None
    add_steps(run, [1_000_001], lambda _: 0.25)
    assert board.curves(run, reply["version"])["curves"][0]["value"][-1] == 0.25
    assert parsed[0] == 1_000_001
    assert following.recent_records(run)[-1]["loss"] == 0.25
    assert parsed[0] < 1_000_300
    run.metrics_file.unlink()


def test_a_half_written_line_counts_once_it_is_whole():
    run = make_run("a")
    add(run, 1, loss=3.0)
    append(run, '{"iteration": 2, "phase": "train", "loss": 2.')
    history = History(run)
    assert curves(history)["train/loss"]["value"] == [3]
    append(run, "5}")
    assert curves(history)["train/loss"]["value"] == [3, 2.5]
    append(run, '\n{"iteration": 3, "ph\n')  # killed in mid-line
    add(run, 3, loss=1.0)
    assert curves(history)["train/loss"]["value"] == [3, 2.5, 1]


def test_a_later_attempt_replaces_what_it_redoes_and_the_queue_takes_no_time():
    run = make_run("a")
    for number in (1, 2, 3, 4):
        add(run, number, loss=9.0, time=100 + number)
    add(run, 3, attempt=2, loss=1.0, time=5000)
    loss = curves(History(run))["train/loss"]
    assert (loss["iteration"], loss["value"], loss["seconds"]) == ([1, 2, 3], [9, 9, 1], [0, 1, 3])


def test_what_a_users_script_may_write():
    run = make_run("a")
    append(run, b'\xef\xbb\xbf{"iteration": 1, "phase": "train", "loss": 1e-3}\r\n\r\n')
    add(run, 2, loss=math.nan, note="text", classes=[0.5], flag=True)
    add(run, 3.0, loss=None, late=7)
    add(run, 4, loss=2)
    add(run, 4, "test", net=1, accuracy=0.5)
    append(
        run, b"[1]\n\xff\x00\n" + b"[" * 5000 + b"\n" + b"x" * (following.READ_BYTES + 9) + b"\n"
    )
    add(run, 10**30, loss=1.0)
    add(run, 5, loss=1.5, huge=10**400)
    found = {key: curve["value"] for key, curve in curves(History(run)).items()}
    assert found == {
        "train/loss": [0.001, None, None, 2, 1.5],
        "train/late": [7],
        "test 1/accuracy": [0.5],
    }


def test_a_rewritten_file_is_read_afresh_and_metrics_are_limited():
    run = make_run("a")
    add_steps(run, range(1, 500))
    history = History(run)
    assert len(curves(history)["train/loss"]["value"]) == 499
    run.metrics_file.write_text("")
    add(run, 1, **{f"m{number}": 1 for number in range(500)})
    assert list(curves(history)) == [f"train/m{number}" for number in range(MOST_METRICS)]


@pytest.mark.parametrize("count", [MOST_POINTS, MOST_POINTS + 1, 1999, 2000, 5001])
def test_thinning_keeps_the_trend_the_range_and_the_end(count):
    run = make_run("a")
    add_steps(run, range(1, count + 1), float)
    loss = curves(History(run))["train/loss"]
    assert MOST_POINTS / 2 <= len(loss["value"]) <= MOST_POINTS
    assert loss["value"] == pytest.approx(loss["iteration"], abs=0.5)
    assert (loss.get("low", loss["value"])[0], loss["value"][-1]) == (1, count)


@given(cuts=st.lists(st.integers(0, 400), max_size=8))
def test_where_a_write_is_cut_makes_no_difference(tmp_path, cuts):
    run = RunDir(tmp_path)
    run.metrics_file.write_text("")
    lines = [{"iteration": n, "phase": "train", "loss": n + 0.125, "é": {}} for n in range(6)]
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
    cursor, records, edges = following.MetricsCursor(run), [], [0, *sorted(cuts), len(text) + 400]
    for first, last in pairwise(edges):
        append(run, text[first:last])
        records += cursor.read()
    assert records == lines
