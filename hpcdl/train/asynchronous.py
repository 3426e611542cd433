"""Asynchronous SGD: rank 0 is a parameter server, and the other ranks are its workers.

The server hands a worker the weights and a batch's number, and applies gradients in the order
they come back. For a test, a snapshot or a stop it lets the workers finish and keeps them waiting.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hpcdl.base.errors import InputError
from hpcdl.engines.torch_engine import TorchEngine
from hpcdl.nets.layer import Step
from hpcdl.rank.environment import heartbeat
from hpcdl.train.strategy import StepResult, Strategy, Task
from hpcdl.train.weights import flat, learnable

_SERVER = 0
_PAUSE = -1
_HEADER_TAG, _BODY_TAG = 1, 2
_STALENESS_PER_WORKER = 4  # equally fast workers are stale by one less than their number


class Asynchronous(Strategy):
    statistics_rank = 1  # the server runs no forward pass

    def __init__(self, task: Task) -> None:
        super().__init__(task, learnable(task.net))
        if not isinstance(task.engine, TorchEngine):
            raise InputError(
                "--parallel async needs --engine torch, and a rank for the server beside the "
                "workers: start at least two."
            )
        self._engine = task.engine
        self._workers = range(1, task.engine.size)
        limit = task.solver.max_staleness
        self._max_staleness = _STALENESS_PER_WORKER * len(self._workers) if limit is None else limit
        self._tensors = [flat(weight.tensor) for weight in self.weights]
        sizes = [len(tensor) for tensor in self._tensors]
        # Only Gloo can receive from any rank, so messages go through host memory.
        self._body = torch.empty(sum(sizes), pin_memory=task.engine.device.type == "cuda")
        self._slots = list(self._body.split_with_sizes(sizes))
        self._header = torch.empty(2, dtype=torch.float64)
        self._next_batch = 0
        self._dropped = 0

    def steps(self, done: int, until: int, wants_stop: Callable[[], bool]) -> Iterator[StepResult]:
        if self._engine.rank == _SERVER:
            return self._serve(done, until, wants_stop)
        return self._work(wants_stop)

    def share_weights(self) -> None:
        for tensor in self._tensors:
            self._engine.broadcast(tensor)

    def _serve(self, done: int, until: int, wants_stop: Callable[[], bool]) -> Iterator[StepResult]:
        self._next_batch = max(self._next_batch, done)
        idle = list(self._workers)
        handed_out_at: dict[int, int] = {}
        stop, failed = False, False
        result = StepResult(iteration=done, loss=0.0, stop=False)
        while True:
            while idle and not stop and done + len(handed_out_at) < until:
                worker = idle.pop(0)
                self._hand_out(worker)
                handed_out_at[worker] = done
            if not handed_out_at:
                break
            worker = self._engine.receive(self._header, tag=_HEADER_TAG)
            self._engine.receive(self._body, worker, tag=_BODY_TAG)
            idle.append(worker)
            loss, worker_stops = self._header.tolist()
            staleness = done - handed_out_at.pop(worker)
            stop = stop or bool(worker_stops) or wants_stop() or not math.isfinite(loss)
            if failed or staleness > self._max_staleness:
                self._dropped += 1
                continue
            self._apply(done)
            done += 1
            failed = not math.isfinite(loss)
            details = {"staleness": float(staleness), "dropped": float(self._dropped)}
            result = StepResult(iteration=done, loss=loss, stop=stop, details=details)
            yield result
        result.stop = stop
        for worker in self._workers:
            self._send_header(worker, _PAUSE, 0)
        self._engine.share([result.iteration, result.loss, result.stop])

    def _hand_out(self, worker: int) -> None:
        torch._foreach_copy_(self._slots, self._tensors)
        self._send_header(worker, self._next_batch, 0)
        self._engine.send(self._body, worker, tag=_BODY_TAG)
        self._next_batch += 1

    def _apply(self, iteration: int) -> None:
        gradients = {
            weight: slot.to(weight.tensor).as_strided(weight.tensor.shape, weight.tensor.stride())
            for weight, slot in zip(self.weights, self._slots, strict=True)
        }
        if self.task.solver.clip_gradients >= 0:
            self._clip(gradients)
        self.update.apply(gradients, self.task.rate(iteration), iteration)

    def _work(self, wants_stop: Callable[[], bool]) -> Iterator[StepResult]:
        while True:
            self._engine.receive(self._header, _SERVER, tag=_HEADER_TAG)
            if (number := int(self._header[0])) == _PAUSE:
                break
            self._engine.receive(self._body, _SERVER, tag=_BODY_TAG)
            torch._foreach_copy_(self._tensors, self._slots)
            loss = self._differentiate(number)
            gradients: list[Tensor] = [flat(weight.take_gradient()) for weight in self.weights]
            torch._foreach_copy_(self._slots, gradients)
            self._send_header(_SERVER, loss, wants_stop())
            self._engine.send(self._body, _SERVER, tag=_BODY_TAG)
            heartbeat()
        iteration, loss, stop = self._engine.share(None)
        yield StepResult(iteration=iteration, loss=loss, stop=stop)

    def _differentiate(self, number: int) -> float:
        parts, rows = self.task.solver.iter_size, range(self.task.batch_size)
        total = 0.0
        for part in range(number * parts, (number + 1) * parts):
            loss, _ = self.forward(self.task.batches.one(part, rows), Step(part, rows))
            (loss / parts).backward()  # type: ignore[no-untyped-call]
            total += loss.item()
        return total / parts

    def _send_header(self, rank: int, first: float, second: float) -> None:
        self._engine.send(torch.tensor([first, second], dtype=torch.float64), rank, tag=_HEADER_TAG)
