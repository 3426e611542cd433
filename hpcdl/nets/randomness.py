"""Random numbers that depend on what they are for, and not on which rank draws them."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from hpcdl.nets.layer import Context


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def row_numbers(context: Context, rows: int) -> range:
    """The global number of each row of a blob."""
    samples = context.step.samples
    if samples is None:
        return range(rows)
    if len(samples) == rows:
        return samples
    first = (samples.start + 1) << 32  # rows are not samples here: at least let the ranks differ
    return range(first, first + rows)


class SampleNoise:
    """Uniform int32 noise, a hash of seed, iteration, layer, global sample and element."""

    def __init__(self, context: Context, layer: str) -> None:
        self._context = context
        self._layer = layer
        self._element_keys = torch.empty(0, dtype=torch.int32)

    def like(self, blob: Tensor) -> Tensor:
        context = self._context
        if self._element_keys.shape[1:] != blob.shape[1:] or not self._element_keys.numel():
            count = blob.shape[1:].numel()
            keys = _keys(derive_seed(context.seed, self._layer), range(count))
            keys = keys.view(1, *blob.shape[1:])
            self._element_keys = (
                keys.to(memory_format=torch.channels_last) if blob.dim() == 4 else keys
            )
        self._element_keys = self._element_keys.to(blob.device)
        seed = derive_seed(context.seed, self._layer, context.step.iteration)
        rows = _keys(seed, row_numbers(context, len(blob))).to(blob.device, non_blocking=True)
        # Both keys are well mixed already, so two rounds are enough to hide their sum.
        noise = self._element_keys + rows.view(-1, *[1] * (blob.dim() - 1))
        noise.bitwise_xor_(noise >> 15).mul_(0x2C1B3C6D)
        return noise.bitwise_xor_(noise >> 12).mul_(0x297A2D39)


def _keys(seed: int, numbers: range) -> Tensor:
    """SplitMix64's outputs at positions `numbers`, cut to 32 bits."""
    x = np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.uint64)
    x = x * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((x >> np.uint64(32)).astype(np.int32))
