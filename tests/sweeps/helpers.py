from collections import Counter
from pathlib import Path

from hpcdl import api

# Each run notes its start and its end, and waits in between while a file holds it back.
NOTED = (
    "echo $0 >>started; mkdir -p pids; echo $$ >pids/$0; "
    "while [ -e hold ] || [ -e hold$0 ]; do sleep 0.1; done; [ ! -e fail$0 ] && echo $0 >>ended"
)
WORK = ["sh", "-c", NOTED, "{n}"]


def sweep_of(count):
    values = ",".join(map(str, range(1, count + 1)))
    return ["submit", "--run-dir", "sweep", "--engine", "torch", "--sweep", f"n={values}"]


def noted(file):
    return Counter(map(int, Path(file).read_text().split()) if Path(file).exists() else [])


def once_each(count):
    return Counter(range(1, count + 1))


def states():
    return [status.state for status in api.status_all(["sweep"])]


def touch(*names):
    for name in names:
        Path(name).touch()


def remove(*names):
    for name in names:
        Path(name).unlink()
