"""A net as a PyTorch module: images in, class scores out."""

from torch import nn


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
