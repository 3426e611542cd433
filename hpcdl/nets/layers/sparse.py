"""What sparse and text input need beyond Caffe's own layers."""

import math

from torch import Tensor
from torch.nn import functional

from hpcdl.config.caffe.net import Shape
from hpcdl.nets.layer import Layer, register_layer
from hpcdl.nets.layers.linear import Weighted


@register_layer("SparseInnerProduct")
class SparseInnerProduct(Weighted):
    """An InnerProduct on rows given as (feature hashes, values), of any length, padded with 0.

    Hashes are folded into `input_dim`. The weight is (input_dim, num_output).
    """

    bottom_counts = (2, 2)

    def setup(self, *shapes: Shape) -> list[Shape]:
        settings, (hashes, values) = self.spec.settings.sparse_inner_product_param, shapes
        self.require(
            len(hashes) == 2 and hashes == values,
            f"its two bottoms must both be (batch, features), not {hashes} and {values}.",
        )
        self.require(
            settings.input_dim and settings.num_output,
            "set input_dim and num_output in its sparse_inner_product_param.",
        )
        self.add_weights((settings.input_dim, settings.num_output), settings)
        self.flops = 2 * math.prod(values) * settings.num_output
        return [(values[0], settings.num_output)]

    def forward(self, hashes: Tensor, values: Tensor) -> Tensor:
        rows = hashes.long() % len(self.weight)
        scales = values.to(self.weight.dtype)
        sums = functional.embedding_bag(rows, self.weight, mode="sum", per_sample_weights=scales)
        return sums if self.bias is None else sums + self.bias


@register_layer("Permute")
class Permute(Layer):
    """Reorders axes, as in SSD's Caffe; those left out keep their order, at the end.

    Batches come with samples first, and Caffe's recurrent layers want time first.
    """

    def setup(self, *shapes: Shape) -> list[Shape]:
        listed, axes = list(self.spec.settings.permute_param.order), range(len(shapes[0]))
        self.order = listed + [axis for axis in axes if axis not in listed]
        self.require(
            sorted(self.order) == list(axes),
            f"order {listed} must name axes of {shapes[0]}, each at most once.",
        )
        return [tuple(shapes[0][axis] for axis in self.order)]

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order).contiguous()
