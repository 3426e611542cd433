"""Test a net on all ranks. Sums and counts are added up, so the rank count changes nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hpcdl.data.feed import Batch
from hpcdl.data.order import rank_slice
from hpcdl.engines.base import Engine
from hpcdl.nets.layer import Step
from hpcdl.nets.net import Net
from hpcdl.rank.environment import heartbeat
from hpcdl.train.data_layers import Feeds


@dataclass(frozen=True, kw_only=True)
class Tester:
    net: Net
    feeds: Feeds
    batches: int | None  # Caffe's test_iter; None is the whole set, each sample once

    @property
    def samples(self) -> int:
        return self.batches * self.feeds.batch_size if self.batches else len(self.feeds)

    def run(
        self, engine: Engine, number: int = 0, wants_stop: Callable[[], bool] = lambda: False
    ) -> dict[str, Any] | None:
        """The outputs of the run's test `number`, or None if a rank wanted to stop first."""
        sums: dict[str, torch.Tensor] = {}
        stopped = False
        for step, batch in self._share(engine, number):
            heartbeat()
            if stopped := wants_stop():
                break
            batch = self.net.moved(batch, engine.device)
            for name, tally in self.net.tally(batch, step).items():
                ratio = torch.stack(torch.broadcast_tensors(*tally))  # type: ignore[no-untyped-call]
                sums[name] = sums[name] + ratio if name in sums else ratio
        if any(engine.sum_numbers([stopped])):
            return None
        outputs: dict[str, Any] = {}
        # Rank 0 is the one sure to have had a batch.
        for name, shape in engine.share({key: ratio.shape for key, ratio in sums.items()}).items():
            nothing = torch.zeros(shape, dtype=torch.float64, device=engine.device)
            total, divisor = engine.sum(sums.get(name, nothing))
            outputs[name] = torch.where(divisor == 0, 0, total / divisor).tolist()
        weights = self.net.loss_weights
        if weights and "loss" not in outputs and weights.keys() <= outputs.keys():
            outputs["loss"] = sum(weight * outputs[name] for name, weight in weights.items())
        return outputs

    def _share(self, engine: Engine, number: int) -> Iterator[tuple[Step, Batch]]:
        if self.batches is None:
            for samples, batch in self.feeds.each_once(engine.rank, engine.size):
                yield Step(0, samples), batch
            return
        rows = range(self.feeds.batch_size)
        ours = rank_slice(self.batches, engine.rank, engine.size)
        first = number * self.batches + ours.start  # as in Caffe, a test goes on from the last
        if ours:
            batches = self.feeds.starting_at(first, rows)
            for index in range(first, first + len(ours)):
                yield Step(index, rows), next(batches)
