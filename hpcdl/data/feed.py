"""A data source as batches of tensors.

All ranks share one endless stream of samples. A batch depends only on the seed, its place in
that stream, the global batch size and the rows asked for, so neither the number of ranks nor
resuming changes the samples, crops or mirrors.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import numpy as np
import torch

from hpcdl.base.errors import InputError
from hpcdl.config.datasets import DataSource
from hpcdl.data import order
from hpcdl.data.prefetch import process_cpus, run_ahead
from hpcdl.data.reader import LARGE_SAMPLE_VALUES, Cached, Parts, padded
from hpcdl.data.sources import open_reader, read_mean_image
from hpcdl.data.transform import Transformer, channels_last, empty_batch

Batch = dict[str, torch.Tensor]
Job = TypeVar("Job")
Result = TypeVar("Result")

MAX_THREADS = 8


class Feed:
    """An opened source. As in Caffe every tensor is float32, labels too.

    With `pin_memory`, for CUDA, batches are page-locked and always prepared ahead.
    """

    def __init__(self, source: DataSource, *, pin_memory: bool = False) -> None:
        self.source = source
        self._pin_memory = pin_memory
        self._stored = open_reader(source)
        self._reader = Cached(self._stored) if source.cache else self._stored
        if not len(self._reader):
            raise InputError(f"{source.path} holds no samples. Check the path.")
        first = self._stored.peek()
        if len(first) < len(source.tops):
            raise InputError(
                f"the data layer has {len(source.tops)} tops ({', '.join(source.tops)}), but "
                f"{source.path} gives only {len(first)}. Is it the right data for this net?"
            )
        self._transform = Transformer(source, first[0], read_mean_image(source))
        shapes = [self._transform.shape, *(sample.shape for sample in first[1:])]
        #: One sample's shape by top, without the batch axis.
        self.shapes: dict[str, tuple[int, ...]] = dict(zip(source.tops, shapes, strict=False))

    def __len__(self) -> int:
        return len(self._reader)

    def batch(self, *, seed: int, position: int, global_batch: int, rows: range) -> Batch:
        """These rows of the global batch that starts `position` samples into the stream."""
        places = range(position + rows.start, position + rows.stop)
        shuffle_seed = seed if self.source.shuffle else None
        if parts := self._staged_parts():
            step = position // global_batch
            samples = order.lane_samples(step, rows, global_batch, parts.starts, shuffle_seed)
        else:
            samples = order.stream_samples(places, len(self), shuffle_seed)
        return self._load(samples, places, seed)

    def batches(
        self, *, seed: int, position: int = 0, global_batch: int, rows: range | None = None
    ) -> Generator[Batch, None, None]:
        """`batch` for ever, from `position` on. `rows` is `order.rank_slice(...)`, or all."""
        ours = range(global_batch) if rows is None else rows
        if parts := self._staged_parts():
            parts.open_span(order.lane_span(ours, global_batch, len(self)))
        return self._map(
            lambda start: self.batch(
                seed=seed, position=start, global_batch=global_batch, rows=ours
            ),
            itertools.count(position, global_batch),
        )

    def each_once(
        self, *, batch_size: int, rank: int = 0, ranks: int = 1, seed: int = 0
    ) -> Generator[tuple[range, Batch], None, None]:
        """This rank's contiguous share of the whole set, as (sample numbers, batch).

        The last batch may be short, and ranks may get different numbers of batches, or none.
        """
        share = order.rank_slice(len(self), rank, ranks)
        starts = range(0, len(share), batch_size)
        return self.each_of((share[start : start + batch_size] for start in starts), seed)

    def each_of(
        self, spans: Iterable[range], seed: int = 0
    ) -> Generator[tuple[range, Batch], None, None]:
        """A batch for each span of sample numbers."""
        return self._map(
            lambda span: (span, self._load(np.arange(span.start, span.stop), span, seed)), spans
        )

    def ids(self, samples: range) -> list[str]:
        """The samples' keys, file names or tags; failing those, their numbers."""
        names = self._reader.ids(np.arange(samples.start, samples.stop)) if samples else []
        names = names or [""] * len(samples)
        return [name or str(sample) for name, sample in zip(names, samples, strict=True)]

    def _staged_parts(self) -> Parts | None:
        staged = self.source.stage and self.source.phase == "train"
        return self._stored if staged and isinstance(self._stored, Parts) else None

    def _map(
        self, load: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Generator[Result, None, None]:
        values = sum(math.prod(shape) for shape in self.shapes.values())
        if self._pin_memory:  # the GPU does the arithmetic, so the cores are free
            return run_ahead(load, jobs, min(len(process_cpus()), MAX_THREADS))
        if self._stored.costly or values > LARGE_SAMPLE_VALUES:
            return run_ahead(load, jobs, min(1 + len(process_cpus()) // 8, MAX_THREADS))
        return (load(job) for job in jobs)

    def _load(self, samples: order.Indices, places: range, seed: int) -> Batch:
        columns = self._reader.read(samples) if len(samples) else []
        batch = {}
        for number, (top, shape) in enumerate(self.shapes.items()):
            if not columns:
                array = empty_batch(0, shape)
            elif self._stored.indexed and shape and isinstance(columns[number], list):
                array = padded(columns[number])  # sparse rows from several parts
            elif number == 0 and not self._stored.indexed:
                array = self._transform(columns[0], places, seed)
            else:
                array = channels_last(np.array(columns[number], np.float32))
            tensor = torch.from_numpy(array)
            batch[top] = tensor.pin_memory() if self._pin_memory else tensor
        return batch
