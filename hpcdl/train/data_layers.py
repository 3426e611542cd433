"""All of a net's data layers as one stream of batches."""

from collections.abc import Iterator, Sequence

import torch

from hpcdl.base.errors import InputError
from hpcdl.config.caffe.net import Shape
from hpcdl.config.datasets import DataSource
from hpcdl.data.feed import Batch, Feed


class Feeds:
    """`batch_size` is the first layer's. One with another size keeps its ratio to the first."""

    def __init__(
        self,
        sources: Sequence[DataSource],
        *,
        batch_size: int,
        seed: int,
        pin_memory: bool = False,
        device: torch.device | None = None,
    ) -> None:
        if not sources:
            raise InputError("the net has no data layer. Add one, or name `data` in the solver.")
        self._feeds = [Feed(source, pin_memory=pin_memory, device=device) for source in sources]
        self.first = self._feeds[0]
        self._seed = seed
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self._feeds[0])

    def shapes(self, rows: range | None = None) -> dict[str, Shape]:
        return {
            top: (len(self._rows(feed, rows or range(self.batch_size))), *shape)
            for feed in self._feeds
            for top, shape in feed.shapes.items()
        }

    def one(self, number: int, rows: range) -> Batch:
        batch: Batch = {}
        for feed in self._feeds:
            size = self._scaled(feed, self.batch_size)
            batch |= feed.batch(
                seed=self._seed,
                position=number * size,
                global_batch=size,
                rows=self._rows(feed, rows),
            )
        return batch

    def starting_at(self, number: int, rows: range) -> Iterator[Batch]:
        streams = []
        for feed in self._feeds:
            size = self._scaled(feed, self.batch_size)
            streams.append(
                feed.batches(
                    seed=self._seed,
                    position=number * size,
                    global_batch=size,
                    rows=self._rows(feed, rows),
                )
            )
        return streams[0] if len(streams) == 1 else map(_merged, *streams)

    def check_one_set(self) -> None:
        if len({(len(feed), feed.source.batch_size) for feed in self._feeds}) > 1:
            raise InputError(
                "the test net's data layers differ in length or batch size, so there is no one "
                "test set. Give test_iter in the solver, or --iterations to `hpcdl test`."
            )

    def each_once(self, rank: int, ranks: int) -> Iterator[tuple[range, Batch]]:
        """This rank's share of the whole set, as (sample numbers, batch)."""
        self.check_one_set()
        streams = [
            feed.each_once(batch_size=self.batch_size, rank=rank, ranks=ranks, seed=self._seed)
            for feed in self._feeds
        ]
        for parts in zip(*streams, strict=True):
            yield parts[0][0], _merged(*(batch for _, batch in parts))

    def _scaled(self, feed: Feed, count: int) -> int:
        return count * feed.source.batch_size // self._feeds[0].source.batch_size

    def _rows(self, feed: Feed, rows: range) -> range:
        return range(self._scaled(feed, rows.start), self._scaled(feed, rows.stop))


def _merged(*batches: Batch) -> Batch:
    return {top: blob for batch in batches for top, blob in batch.items()}
