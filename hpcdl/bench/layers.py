"""Each layer's share of the forward and the backward pass."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hpcdl.nets.net import Net
from hpcdl.runs.rank import heartbeat


def clock(device: torch.device) -> Callable[[], float]:
    """Seconds, once the device has done what it was asked to."""

    def after_gpu() -> float:
        torch.cuda.synchronize(device)
        return time.perf_counter()

    return after_gpu if device.type == "cuda" else time.perf_counter


class _Stopwatch:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._started = 0.0
        self.seconds: list[float] = []  # by pass

    def start(self, *_: object) -> None:
        self._started = self._now()

    def stop(self, *_: object) -> None:
        self.seconds[-1] += self._now() - self._started


class _LayerTimer:
    """Backward is timed on the graph's nodes: module hooks would forbid in-place layers."""

    def __init__(self, now: Callable[[], float], claimed: set[Any]) -> None:
        self.forward = _Stopwatch(now)
        self.backward = _Stopwatch(now)
        self._claimed = claimed

    def after_forward(self, layer: nn.Module, bottoms: object, result: Any) -> None:
        self.forward.stop()
        tops = result if isinstance(result, list | tuple) else [result]
        nodes: list[Any] = [top.grad_fn for top in tops if isinstance(top, Tensor)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._claimed:
                self._claimed.add(node)
                node.register_prehook(self.backward.start)
                node.register_hook(self.backward.stop)
                nodes += [earlier for earlier, _ in node.next_functions]


def time_layers(
    net: Net, loss: Callable[[], Tensor], device: torch.device, passes: int
) -> list[dict[str, Any]]:
    """Median milliseconds by layer. One that the loss does not need is not run, and takes 0."""
    claimed: set[Any] = set()
    timers = [
        (name, layer, _LayerTimer(clock(device), claimed)) for name, layer in net.named_layers()
    ]
    with ExitStack() as hooks:
        for _, layer, timer in timers:
            hooks.enter_context(layer.register_forward_pre_hook(timer.forward.start))
            hooks.enter_context(layer.register_forward_hook(timer.after_forward))
        for _ in range(passes):
            heartbeat()
            for _, _, timer in timers:
                timer.forward.seconds.append(0.0)
                timer.backward.seconds.append(0.0)
            loss().backward()  # type: ignore[no-untyped-call]
            net.zero_grad()
            claimed.clear()
    return [
        {
            "name": name,
            "forward_ms": 1e3 * statistics.median(timer.forward.seconds),
            "backward_ms": 1e3 * statistics.median(timer.backward.seconds),
        }
        for name, _, timer in timers
    ]
