"""The learning rate: Caffe's policies, warm-up, and scaling for large batches."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from hpcdl.config.solver import Solver

_DEFAULT_WARMUP_SHARE = 0.05  # of the run, when the rate is scaled and warmup_iter is not set


@dataclass(frozen=True, kw_only=True)
class Schedule:
    solver: Solver
    max_iter: int
    batch_growth: float = 1.0  # the batch in use, over the one that the solver was written for
    # These share the rate, so that a sample weighs what it does in a synchronous step. At the
    # whole rate, stale gradients and momentum make even LeNet diverge on three workers.
    async_workers: int = 1

    @property
    def scale(self) -> float:
        exponent = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[self.solver.lr_scaling]
        return math.pow(self.batch_growth, exponent)

    @property
    def warmup_iter(self) -> int:
        unasked = int(_DEFAULT_WARMUP_SHARE * self.max_iter) if self.scale > 1 else 0
        return self.solver.warmup_iter or unasked

    def rate(self, iteration: int) -> float:
        """For the update that follows `iteration` completed ones."""
        return self._undivided_rate(iteration) / self.async_workers

    def _undivided_rate(self, iteration: int) -> float:
        solver = self.solver
        full = solver.base_lr * self.scale
        if iteration < self.warmup_iter:
            start = solver.warmup_start_lr or (solver.base_lr if self.scale > 1 else 0.0)
            return start + (full - start) * iteration / self.warmup_iter
        return full * self._decay(iteration)

    def _decay(self, iteration: int) -> float:
        solver = self.solver
        match solver.lr_policy:
            case "fixed":
                return 1.0
            case "step":
                return math.pow(solver.gamma, iteration // solver.stepsize)
            case "multistep":
                return math.pow(solver.gamma, bisect_right(solver.stepvalue, iteration))
            case "exp":
                return math.pow(solver.gamma, iteration)
            case "inv":
                return math.pow(1 + solver.gamma * iteration, -solver.power)
            case "poly":
                return math.pow(1 - iteration / self.max_iter, solver.power)
            case "cosine":  # from where the warm-up ends
                done = (iteration - self.warmup_iter) / max(self.max_iter - self.warmup_iter, 1)
                return 0.5 + 0.5 * math.cos(math.pi * done)
            case "sigmoid":  # by tanh, which cannot overflow
                return 0.5 + 0.5 * math.tanh(0.5 * solver.gamma * (iteration - solver.stepsize))
