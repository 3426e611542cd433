"""A net's shapes, parameters and arithmetic, layer by layer."""

from collections import Counter
from typing import Any

from hpcdl.nets.layered import LayeredNet
from hpcdl.nets.net import Net


def summarize(net: Net) -> dict[str, Any]:
    """`flops` are those of one forward pass's matrix products, and unknown for a user's module."""
    rows = [_row(name, "input", {name: shape}, 0, 0) for name, shape in net.input_shapes.items()]
    flops = None
    if isinstance(net, LayeredNet):
        owned: Counter[str] = Counter()
        for param in net.params:
            owned[param.layer] += param.tensor.numel()
        for layer in net.layers:
            tops = dict(zip(layer.spec.tops, layer.top_shapes or (), strict=True))
            count = owned[layer.name] if layer.fillers else 0
            rows.append(_row(layer.name, layer.spec.type, tops, count, layer.flops))
        flops = sum(layer.flops for layer in net.layers)
    else:
        for name, module in net.named_layers():
            count = sum(tensor.numel() for tensor in module.parameters())
            rows.append(_row(name, type(module).__name__, {}, count, 0))
    return {
        "name": net.name,
        "params": sum(param.tensor.numel() for param in net.params),
        "flops": flops,
        "blobs": net.blob_shapes,
        "layers": rows,
    }


def _row(name: str, kind: str, tops: object, params: int, flops: int) -> dict[str, Any]:
    return {"name": name, "type": kind, "tops": tops, "params": params, "flops": flops}
