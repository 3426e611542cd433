"""Layers that normalise by statistics of their input."""

import torch
from torch import Tensor, nn

from hpcdl.config.caffe.net import Shape
from hpcdl.nets.layer import Layer, register_layer
from hpcdl.nets.layers.arithmetic import Scale
from hpcdl.nets.synchronized import SumOverRanks, normalize_together


@register_layer("BatchNorm")
class BatchNorm(Layer):
    """Caffe keeps decaying sums of the mean and variance, and the sum of their weights."""

    top_is_scratch = True
    takes_bf16 = True  # the kernels add up in float32
    sum_over_ranks: SumOverRanks | None = None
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

    def can_absorb(self, follower: Layer) -> bool:
        if type(follower) is not Scale or len(follower.bottom_shapes) > 1:
            return False
        return follower.first_axis == 1 and follower.blobs()[0].dim() == 1

    def forward(self, x: Tensor, *, absorbed: Scale | None = None) -> Tensor:
        if x.dim() == 1:
            return self.forward(x[:, None])[:, 0]
        weight: Tensor | None = absorbed.weight if absorbed else None
        bias: Tensor | None = absorbed.bias if absorbed and absorbed.has_bias else None
        if x.is_cuda:  # cuDNN is used only if there are both
            weight = torch.ones_like(self.mean_sum) if weight is None else weight
            bias = torch.zeros_like(self.mean_sum) if bias is None else bias
        if self.frozen:
            share = torch.where(self.weight_sum == 0, 0, 1 / self.weight_sum)
            mean, variance = self.mean_sum * share, self.variance_sum * share
            return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps, True)
        if self.sum_over_ranks:
            top, mean, variance = normalize_together(x, weight, bias, self.eps, self.sum_over_ranks)
        else:  # with momentum 1, the kernel leaves this batch's mean and unbiased variance here
            mean, variance = torch.zeros_like(self.mean_sum), torch.zeros_like(self.mean_sum)
            top = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, self.eps, True)
            variance = variance if x.numel() > self.channels else torch.zeros_like(variance)
        self.mean_sum.mul_(self.decay).add_(mean)
        self.variance_sum.mul_(self.decay).add_(variance)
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
