"""Caffe's BlobProto <-> tensors, fast enough for the largest layers."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcdl.base.errors import InputError
from hpcdl.config.caffe.schema import read_binary

_DATA_TAG = b"\x2a"  # field 5, packed


def to_tensor(blob: Any, source: Path) -> Tensor:
    """An old blob always has four axes, so a bias comes back as (1, 1, 1, n)."""
    shape = tuple(blob.shape.dim)
    if any(blob.HasField(name) for name in ("num", "channels", "height", "width")):
        shape = (blob.num, blob.channels, blob.height, blob.width)
    count = len(blob.double_data) or len(blob.data)
    if count != math.prod(shape) or min(shape, default=0) < 0:
        raise InputError(
            f"{source} is damaged: a blob of shape {shape} has {count} values. Copy it again."
        )
    if blob.double_data:
        return torch.tensor(list(blob.double_data), dtype=torch.float32).view(shape)
    # Reading a repeated field makes a Python float of each value; its wire form is the raw array.
    bare = type(blob)()
    bare.CopyFrom(blob)
    bare.DiscardUnknownFields()
    for name in ("num", "channels", "height", "width", "shape"):
        bare.ClearField(name)
    raw = bare.SerializeToString()
    values = np.frombuffer(raw, "<f4", count, len(raw) - 4 * count)
    return torch.from_numpy(values.astype(np.float32)).view(shape)


def store_tensor(blob: Any, tensor: Tensor) -> None:
    raw = tensor.detach().float().cpu().numpy().astype("<f4", copy=False).tobytes()
    blob.shape.SetInParent()
    blob.shape.dim.extend(tensor.shape)
    blob.MergeFromString(_DATA_TAG + _varint(len(raw)) + raw)


def read_blob(path: Path) -> Tensor:
    return to_tensor(read_binary(path, "BlobProto", ".binaryproto file"), path)


def _varint(number: int) -> bytes:
    groups = [(number >> shift) & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
