"""Layers that move values without changing them."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from hpcdl.config.caffe.net import Shape
from hpcdl.nets.layer import Layer, register_layer


@register_layer("IntelPack", "IntelUnpack")
class Identity(Layer):
    """Intel's Caffe changes its memory layout here."""

    bottom_counts = (1, None)

    def setup(self, *shapes: Shape) -> list[Shape]:
        return list(shapes)

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        return bottoms


@register_layer("Split")
class Split(Layer):
    def setup(self, *shapes: Shape) -> list[Shape]:
        return [shapes[0]] * len(self.spec.tops)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x] * len(self.spec.tops)


@register_layer("Silence")
class Silence(Layer):
    bottom_counts = (1, None)

    def setup(self, *shapes: Shape) -> list[Shape]:
        return []

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return []


@register_layer("Concat")
class Concat(Layer):
    bottom_counts = (1, None)
    top_is_scratch = True

    def setup(self, *shapes: Shape) -> list[Shape]:
        settings = self.spec.settings.concat_param
        written = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
        self.along = axis = self.axis(written, shapes[0])
        self.require(
            len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1,
            f"its bottoms may differ only along axis {axis}, but have shapes {shapes}.",
        )
        return [(*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])]

    def forward(self, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.along)


@register_layer("Slice")
class Slice(Layer):
    def setup(self, *shapes: Shape) -> None:
        settings = self.spec.settings.slice_param
        written = settings.slice_dim if settings.HasField("slice_dim") else settings.axis
        self.along = self.axis(written, shapes[0])
        self.points = list(settings.slice_point)
        size, count = shapes[0][self.along], len(self.spec.tops)
        self.require(
            all(a < b for a, b in pairwise([0, *self.points, size])),
            f"slice_point values must rise, from above 0 to below {size}.",
        )
        self.require(
            self.points or (count and size % count == 0),
            f"{size} does not divide into {count} equal tops. Give slice_point.",
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.tensor_split(self.points or len(self.spec.tops), self.along)


@register_layer("Flatten")
class Flatten(Layer):
    def setup(self, *shapes: Shape) -> list[Shape]:
        settings, shape = self.spec.settings.flatten_param, shapes[0]
        self.first, self.last = self.axis(settings.axis, shape), self.axis(settings.end_axis, shape)
        self.require(self.first <= self.last, "end_axis must not come before axis.")
        merged = math.prod(shape[self.first : self.last + 1])
        return [(*shape[: self.first], merged, *shape[self.last + 1 :])]

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.first, self.last)


@register_layer("Reshape")
class Reshape(Layer):
    def setup(self, *shapes: Shape) -> None:
        settings, rank = self.spec.settings.reshape_param, len(shapes[0])
        self.start = settings.axis if settings.axis >= 0 else rank + settings.axis + 1
        self.end = rank if settings.num_axes == -1 else self.start + settings.num_axes
        self.require(
            0 <= self.start <= self.end <= rank, f"axis and num_axes do not fit {shapes[0]}."
        )
        self.sizes = list(settings.shape.dim)

    def forward(self, x: Tensor) -> Tensor:
        sizes = [size or x.shape[axis] for axis, size in enumerate(self.sizes, self.start)]
        if self.start == 0 and -1 not in sizes and self.sizes[:1] == [*self.bottom_shapes[0][:1]]:
            sizes[:1] = x.shape[:1]  # the batch size was spelt out, and this batch may be shorter
        return x.reshape([*x.shape[: self.start], *sizes, *x.shape[self.end :]])


@register_layer("Crop")
class Crop(Layer):
    bottom_counts = (2, 2)

    def setup(self, *shapes: Shape) -> None:
        settings = self.spec.settings.crop_param
        self.first = self.axis(settings.axis, shapes[0])
        count, offsets = len(shapes[0]) - self.first, list(settings.offset) or [0]
        self.offsets = offsets * count if len(offsets) == 1 else offsets
        self.require(len(self.offsets) == count, "give one offset, or one for each cropped axis.")

    def forward(self, x: Tensor, reference: Tensor) -> Tensor:
        for axis, offset in enumerate(self.offsets, self.first):
            x = x.narrow(axis, offset, reference.shape[axis])
        return x


@register_layer("Tile")
class Tile(Layer):
    def forward(self, x: Tensor) -> Tensor:
        settings = self.spec.settings.tile_param
        repeats = [1] * x.dim()
        repeats[settings.axis] = settings.tiles
        return x.repeat(repeats)


@register_layer("BatchReindex")
class BatchReindex(Layer):
    bottom_counts = (2, 2)

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices.long())


@register_layer("Filter")
class Filter(Layer):
    """Keeps the samples whose value in the last bottom is not 0."""

    bottom_counts = (2, None)

    def setup(self, *shapes: Shape) -> list[Shape]:
        return list(shapes[:-1])

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        kept = bottoms[-1].reshape(-1) != 0
        return [x[kept] for x in bottoms[:-1]]
