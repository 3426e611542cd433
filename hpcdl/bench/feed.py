"""Time the input pipeline alone, and compare it with the step that it must feed."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hpcdl.bench.layers import clock
from hpcdl.data.feed import MAX_THREADS, Batch
from hpcdl.engines.base import Engine
from hpcdl.rank.environment import heartbeat
from hpcdl.train.data_layers import Feeds

_MAX_SECONDS = 20.0


def time_feed(
    feeds: Feeds, rows: range, engine: Engine, batches: int, batch_seconds: float, readers: int
) -> dict[str, Any]:
    """All ranks read at once, as in training. A step takes a batch every `batch_seconds`.

    `readers` is how many ranks read whole batches of their own.
    """
    threads = feeds.first.threads
    engine.barrier()
    stream = feeds.starting_at(0, rows)
    # Threads finish their batches together, so only whole rounds show their pace.
    each = max(threads, 1)
    _take(stream, each)
    wall, cpu = _seconds(stream, each, max(math.ceil(batches / each), 4), clock(engine.device))
    wall, cpu = (max(engine.gather_numbers(seconds)) for seconds in (wall, cpu))
    # On the CPU, the pipeline takes its time from the cores that compute.
    shared = cpu / (torch.get_num_threads() if threads else 1) if engine.device.type == "cpu" else 0
    fed_seconds = max(wall, batch_seconds + shared)
    return {
        "batch_ms": 1e3 * wall,
        "cpu_ms": 1e3 * cpu,
        "samples_per_second": readers * feeds.batch_size / wall,
        "threads": threads,
        "max_threads": MAX_THREADS,
        "limit": "feed" if wall > batch_seconds else "step",
        "waits_for_storage": cpu < wall / 2,
        "cores_needed": max(math.ceil(cpu / batch_seconds), 1),
        "expected_samples_per_second": readers * feeds.batch_size / fed_seconds,
    }


def _seconds(
    stream: Iterator[Batch], each: int, rounds: int, now: Callable[[], float]
) -> tuple[float, float]:
    """A batch's wall time and CPU time."""
    started, cpu_before, count = now(), time.process_time(), 0
    while count < rounds * each and time.perf_counter() - started < _MAX_SECONDS:
        _take(stream, each)
        count += each
    cpu = time.process_time() - cpu_before
    return (now() - started) / count, cpu / count


def _take(stream: Iterator[Batch], count: int) -> None:
    for _ in range(count):
        next(stream)
        heartbeat()
