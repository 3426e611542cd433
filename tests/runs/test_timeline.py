import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.runs.metrics import standing


def logged(*attempts, names=("loss", "lr")):
    """Each metric in a record of its own, as TensorBoard's events give them."""
    return [
        {"attempt": attempt, "iteration": step, "phase": "train", name: attempt}
        for attempt, steps in enumerate(attempts, 1)
        for step in steps
        for name in names
    ]


def curve(records, name="loss"):
    return [(one["iteration"], one[name]) for one in standing(records) if name in one]


@pytest.mark.parametrize(
    ("attempts", "steps", "by"),
    [
        ([[0, 10, 20, 0, 10, 20]], [0, 10, 20, 30, 40, 50], "111111"),  # two epochs
        ([[1, 2, 3], [1, 2]], [1, 2], "22"),  # there was no checkpoint
        ([[1, 2, 3, 4, 5, 4, 5, 6]], [1, 2, 3, 4, 5, 6], "111111"),  # it rolled back by itself
        ([[1, 2, 3, 5, 4, 6]], [1, 2, 3, 5, 4, 6], "111111"),  # one record was late
        ([[1, 2, 3], [3, 4]], [1, 2, 3, 4], "1122"),
        ([[1, 2, 3, 4], [3], [2, 3]], [1, 2, 3], "133"),
        ([[1, 2, 1, 2], [1, 2]], [1, 2, 3, 4, 5, 6], "111122"),  # it stopped between epochs
    ],
)
def test_epochs_go_on_and_resumes_replace(attempts, steps, by):
    for name in ("loss", "lr"):
        assert curve(logged(*attempts), name) == list(zip(steps, map(int, by), strict=True))


def test_metrics_that_count_epochs_do_not_disturb_those_that_count_steps():
    records = []
    for epoch in range(3):
        records += logged(range(10 * epoch, 10 * epoch + 10), names=["loss"])
        records += logged([epoch], names=["epoch_loss"])
    assert [step for step, _ in curve(records)] == list(range(30))
    assert [step for step, _ in curve(records, "epoch_loss")] == [0, 1, 2]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=6))
def test_any_resumes_leave_each_step_once(moves):
    attempts, reached = [], 0
    for back, forward in moves:
        saved = max(0, reached - back)
        attempts.append(range(saved + 1, (reached := saved + forward) + 1))
    assert [step for step, _ in curve(logged(*attempts))] == list(range(1, reached + 1))
