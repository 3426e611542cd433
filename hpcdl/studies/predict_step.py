"""One synchronous step, played through on two clocks: a rank's, and its node's link's.

This follows train/synchronous.py. Gradients travel while backward goes on; a split layer's
activations are waited for.
"""

from dataclasses import dataclass

from hpcdl.studies.predict_link import Link
from hpcdl.studies.predict_net import Layout, Split


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """What was measured on one rank."""

    forward: list[float]  # seconds a sample, by layer
    backward: list[float]
    update: float  # seconds a byte of weights: all of a step that is not layers or waiting


@dataclass(frozen=True, kw_only=True)
class Shape:
    parallel: str
    nodes: int
    ranks_per_node: int
    global_batch: int  # of one pass
    passes: int = 1  # the solver's iter_size
    fp16: bool = False


class Step:
    def __init__(self, shape: Shape, layout: Layout, speeds: Speeds, link: Link) -> None:
        self.seconds = self.waited_seconds = self.bytes_sent = 0.0
        self._shape, self._link = shape, link
        self._ranks = shape.nodes * shape.ranks_per_node
        self._link_free_at = 0.0
        for remaining in reversed(range(shape.passes)):
            arrivals = self._pass(layout, speeds, is_last=not remaining)
        scalars_at = self._sum(0) if not layout.buckets else 0.0  # else they ride in a bucket
        self.seconds += layout.own_bytes * speeds.update
        for bucket, arrival in zip(layout.buckets, arrivals, strict=True):
            self._wait(arrival)
            self.seconds += bucket.size * speeds.update
        self._wait(scalars_at)

    def _pass(self, layout: Layout, speeds: Speeds, *, is_last: bool) -> list[float]:
        """Returns when each bucket's sum will have arrived."""
        for splits, seconds in zip(layout.splits, speeds.forward, strict=True):
            self.seconds += seconds * self._samples(splits)
            for split in splits:
                self._exchange(split, forward=True)
        unsent, arrivals = list(layout.buckets) if is_last else [], []
        for index, splits in reversed(list(enumerate(layout.splits))):
            self.seconds += speeds.backward[index] * self._samples(splits)
            for split in splits:
                self._exchange(split, forward=False)
            while unsent and unsent[0].layer >= index:
                arrivals.append(self._sum(unsent.pop(0).size / (2 if self._shape.fp16 else 1)))
        return arrivals

    def _samples(self, splits: list[Split]) -> float:
        """A rank's share of a layer's arithmetic, in samples."""
        batch = self._shape.global_batch
        if splits:
            return batch / self._ranks
        return batch if self._shape.parallel == "model" else -(-batch // self._ranks)

    def _exchange(self, split: Split, *, forward: bool) -> None:
        share = self._shape.global_batch / self._ranks
        if self._shape.parallel == "hybrid":
            if forward or split.passes_gradient:
                self._wait(self._swap(split.input_bytes * share))
            self._wait(self._swap(split.output_bytes * share / self._ranks))
        elif forward:
            self._wait(self._swap(split.output_bytes * share))
        elif split.passes_gradient:
            self._wait(self._sum(split.input_bytes * self._shape.global_batch))

    def _sum(self, size: float) -> float:
        """As in a ring, a node sends no more than one of its ranks does."""
        sent = 2 * size * (self._ranks - 1) / self._ranks
        return self._send(by_rank=sent, by_node=sent, phases=2)

    def _swap(self, size: float) -> float:
        """Every rank sends `size` bytes to every other."""
        near = self._shape.ranks_per_node
        by_node = size * near * (self._ranks - near)
        return self._send(by_rank=size * (self._ranks - 1), by_node=by_node, phases=1)

    def _send(self, *, by_rank: float, by_node: float, phases: int) -> float:
        self.bytes_sent += by_rank
        seconds = self._link.seconds(by_node, nodes=self._shape.nodes, phases=phases)
        self._link_free_at = max(self._link_free_at, self.seconds) + seconds
        return self._link_free_at

    def _wait(self, until: float) -> None:
        self.waited_seconds += max(0.0, until - self.seconds)
        self.seconds = max(self.seconds, until)
