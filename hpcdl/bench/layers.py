"""Each layer's share of the forward and the backward pass."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcdl.nets.net import Net
from hpcdl.rank.environment import heartbeat


def clock(device: torch.device) -> Callable[[], float]:
    """Seconds, once the device has done what it was asked to."""

    def after_gpu() -> float:
        torch.cuda.synchronize(device)
        return time.perf_counter()

    return after_gpu if device.type == "cuda" else time.perf_counter


class _PassTimer:
    """On a GPU it leaves events in the stream, so that the host never waits inside a pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.marks: list[list[Any]] = []  # by pass: start, stop, start, stop, ...

    def mark(self, *_: object) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            event.record(torch.cuda.current_stream(self._device))
            self.marks[-1].append(event)
        else:
            self.marks[-1].append(time.perf_counter())

    def median_ms(self) -> float:
        return statistics.median(
            sum(map(self._between_ms, marks[::2], marks[1::2]), 0.0) for marks in self.marks
        )

    def _between_ms(self, start: Any, stop: Any) -> float:
        if self._device.type != "cuda":
            return float(1e3 * (stop - start))
        stop.synchronize()
        return float(start.elapsed_time(stop))


class _LayerTimer:
    """Backward is timed on the graph's nodes: module hooks would forbid in-place layers."""

    def __init__(self, device: torch.device, claimed: set[Any]) -> None:
        self.forward = _PassTimer(device)
        self.backward = _PassTimer(device)
        self._claimed = claimed

    def after_forward(self, layer: nn.Module, bottoms: object, result: Any) -> None:
        self.forward.mark()
        tops = result if isinstance(result, list | tuple) else [result]
        nodes: list[Any] = [top.grad_fn for top in tops if isinstance(top, Tensor)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._claimed:
                self._claimed.add(node)
                node.register_prehook(self.backward.mark)
                node.register_hook(self.backward.mark)
                nodes += [earlier for earlier, _ in node.next_functions]


def time_layers(
    net: Net, loss: Callable[[], Tensor], device: torch.device, passes: int
) -> list[dict[str, Any]]:
    """Median milliseconds by layer. One takes 0 if it is not needed, or `fused_into` another."""
    fused_into: dict[object, str] = {}

    def note_fusion(name: str, layer: nn.Module, bottoms: object, options: dict[str, Any]) -> None:
        fused_into[options.get("absorbed")] = name

    claimed: set[Any] = set()
    timers = [(name, layer, _LayerTimer(device, claimed)) for name, layer in net.named_layers()]
    with ExitStack() as hooks:
        for name, layer, timer in timers:
            noting = partial(note_fusion, name)
            hooks.enter_context(layer.register_forward_pre_hook(noting, with_kwargs=True))
            hooks.enter_context(layer.register_forward_pre_hook(timer.forward.mark))
            hooks.enter_context(layer.register_forward_hook(timer.after_forward))
        for _ in range(passes):
            heartbeat()
            for _, _, timer in timers:
                timer.forward.marks.append([])
                timer.backward.marks.append([])
            loss().backward()  # type: ignore[no-untyped-call]
            net.zero_grad()
            claimed.clear()
    return [
        {
            "name": name,
            "forward_ms": timer.forward.median_ms(),
            "backward_ms": timer.backward.median_ms(),
            **({"fused_into": fused_into[layer]} if layer in fused_into else {}),
        }
        for name, layer, timer in timers
    ]
