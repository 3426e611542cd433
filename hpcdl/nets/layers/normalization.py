"""Layers that normalise by statistics of their input."""

import torch
from torch import Tensor, nn

from hpcdl.config.caffe.net import Shape
from hpcdl.nets.layer import Layer, register_layer


@register_layer("BatchNorm")
class BatchNorm(Layer):
    """Caffe keeps decaying sums of the mean and variance, and the sum of their weights."""

    top_is_scratch = True
    mean_sum: nn.Parameter
    variance_sum: nn.Parameter
    weight_sum: nn.Parameter

    def setup(self, *shapes: Shape) -> list[Shape]:
        settings, shape = self.spec.settings.batch_norm_param, shapes[0]
        self.frozen = self.spec.phase == "TEST"
        if settings.HasField("use_global_stats"):
            self.frozen = settings.use_global_stats
        self.decay, self.eps = settings.moving_average_fraction, settings.eps
        self.channels = shape[1] if len(shape) > 1 else 1
        self.add_blob("mean_sum", (self.channels,), statistic=True)
        self.add_blob("variance_sum", (self.channels,), statistic=True)
        self.add_blob("weight_sum", (1,), statistic=True)
        return [shape]

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 1:
            return self.forward(x[:, None])[:, 0]
        if self.frozen:
            share = torch.where(self.weight_sum == 0, 0, 1 / self.weight_sum)
            mean, variance = self.mean_sum * share, self.variance_sum * share
        else:  # with momentum 1, the kernel leaves this batch's mean and unbiased variance here
            mean, variance = torch.zeros_like(self.mean_sum), torch.zeros_like(self.mean_sum)
        top = torch.batch_norm(x, None, None, mean, variance, not self.frozen, 1.0, self.eps, False)
        if not self.frozen:
            self.mean_sum.mul_(self.decay).add_(mean)
            self.variance_sum.mul_(self.decay).add_(variance if x.numel() > self.channels else 0)
            self.weight_sum.mul_(self.decay).add_(1)
        return top


@register_layer("MVN")
class MeanVarianceNorm(Layer):
    def setup(self, *shapes: Shape) -> list[Shape]:
        return [shapes[0]]

    def forward(self, x: Tensor) -> Tensor:
        settings = self.spec.settings.mvn_param
        rows = x.reshape(*x.shape[: 1 if settings.across_channels else 2], -1)
        rows = rows - rows.mean(-1, keepdim=True)
        if settings.normalize_variance:
            deviation = torch.linalg.vector_norm(rows, dim=-1, keepdim=True) / rows.shape[-1] ** 0.5
            rows = rows / (deviation + settings.eps)
        return rows.reshape(x.shape)


@register_layer("Softmax")
class Softmax(Layer):
    def setup(self, *shapes: Shape) -> list[Shape]:
        self.class_axis = self.axis(self.spec.settings.softmax_param.axis, shapes[0])
        return [shapes[0]]

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.class_axis)
