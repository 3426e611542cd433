"""What a net gives each strategy to send: weights and activations, by layer."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hpcdl.base.errors import InputError
from hpcdl.bench.requests import Timing
from hpcdl.nets.build import build_net
from hpcdl.nets.layer import Layer
from hpcdl.train.exchange import buckets_of
from hpcdl.train.splitting import splittable
from hpcdl.train.weights import learnable

_FLOAT_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Split:
    """A layer whose weights are divided among the ranks. Sizes are for one sample."""

    input_bytes: float
    output_bytes: float
    passes_gradient: bool  # to its input: not so if nothing below it learns


@dataclass(frozen=True)
class Bucket:
    size: int
    layer: int  # it is full once backward has passed this one


@dataclass(frozen=True)
class Layout:
    splits: list[list[Split]]  # for each timed layer; a user's module may hold several
    buckets: list[Bucket]  # of the gradients that are summed, in the order they are sent
    own_bytes: float  # of the weights that a rank updates without waiting for others


class Anatomy:
    """Building one is also the check that the net can be timed."""

    def __init__(self, timing: Timing) -> None:
        device = "cpu" if timing.net.factory else "meta"
        self._net = net = build_net(timing.net, timing.shapes, device=device).eval()
        self._weights = learnable(net)
        self.name = net.name
        self.weight_bytes = sum(weight.tensor.nbytes for weight in self._weights)
        if not self.weight_bytes or not (shape := next(iter(net.input_shapes.values()), ())):
            raise InputError(
                f"{timing.net.path}: the net has nothing to learn, so no step to time."
            )
        self._batch = shape[0]
        self._layers = [layer for _, layer in net.named_layers()]
        self._layer_of: dict[int, int] = {}
        for index, layer in enumerate(self._layers):
            for tensor in layer.parameters():
                self._layer_of.setdefault(id(tensor), index)
        self._splits = self._measure(splittable(net, "model", 1))

    def layout(self, parallel: str, ranks: int) -> Layout:
        is_split = parallel != "data" and ranks > 1
        split = set(splittable(self._net, parallel, ranks) if is_split else [])
        divided = {id(tensor) for layer in split for tensor in layer.parameters()}
        whole = [weight for weight in self._weights if id(weight.tensor) not in divided]
        whole_bytes = sum(weight.tensor.nbytes for weight in whole)
        own_bytes = (self.weight_bytes - whole_bytes) / ranks
        buckets = [
            Bucket(
                sum(weight.tensor.nbytes for weight in group),
                min(self._layer_of.get(id(weight.tensor), 0) for weight in group),
            )
            for group in buckets_of(whole[::-1])
        ]
        if parallel == "model" or ranks == 1:  # every rank has the whole gradient already
            buckets, own_bytes = [], own_bytes + whole_bytes
        splits = [
            [self._splits[part] for part in layer.modules() if part in split & self._splits.keys()]
            for layer in self._layers
        ]
        return Layout(splits, buckets, own_bytes)

    def _measure(self, layers: list[nn.Module]) -> dict[nn.Module, Split]:
        splits = {}

        def record(layer: nn.Module, inputs: int, outputs: int, passes_gradient: bool) -> None:
            splits[layer] = Split(
                input_bytes=_FLOAT_BYTES * inputs / self._batch,
                output_bytes=_FLOAT_BYTES * outputs / self._batch,
                passes_gradient=passes_gradient,
            )

        def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            record(layer, inputs[0].numel(), output.numel(), inputs[0].requires_grad)

        first_to_learn = min(self._layer_of.get(id(weight.tensor), 0) for weight in self._weights)
        with ExitStack() as hooks:
            for layer in layers:
                if isinstance(layer, Layer) and layer.top_shapes:
                    sizes = math.prod(layer.bottom_shapes[0]), math.prod(layer.top_shapes[0])
                    record(layer, *sizes, self._layers.index(layer) > first_to_learn)
                else:
                    hooks.enter_context(layer.register_forward_hook(watch))
            if len(splits) < len(layers):  # a user's module shows its shapes only when it runs
                self._net({key: torch.zeros(size) for key, size in self._net.input_shapes.items()})
        return splits
