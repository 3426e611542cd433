"""Formats that are plain arrays: IDX, CIFAR-10's binaries, and made-up data."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from hpcdl.base.errors import InputError
from hpcdl.config.datasets import DataSource, Filler
from hpcdl.data.order import Indices, hashed
from hpcdl.data.reader import Array, Column, Reader

DUMMY_SAMPLES = {"train": 50_000, "test": 1_000}

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_SHAPE = (3, 32, 32)
_NOISE_WINDOWS = 1 << 16


class Arrays(Reader):
    def __init__(self, *arrays: Array) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return len(self._arrays[0])

    def read(self, samples: Indices) -> list[Column]:
        return [array[samples] for array in self._arrays]


def open_idx(images_file: Path, labels_file: Path) -> Reader:
    images, labels = _read_idx(images_file), _read_idx(labels_file)
    if len(images) != len(labels):
        raise InputError(
            f"{images_file} has {len(images)} images, but {labels_file} has {len(labels)} "
            "labels. Are they a pair?"
        )
    return Arrays(images[:, None] if images.ndim == 3 else images, labels)


def open_cifar(path: Path) -> Reader:
    """The planes stay in the file's RGB order, as Caffe's convert_cifar_data leaves them."""
    record_bytes = 1 + math.prod(_CIFAR_SHAPE)
    size = path.stat().st_size
    if size == 0 or size % record_bytes:
        raise InputError(
            f"{path} is cut short, or is not a CIFAR-10 binary file ({record_bytes} bytes an "
            "image). `hpcdl data get cifar10` fetches them."
        )
    records = np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, record_bytes)
    return Arrays(records[:, 1:].reshape(-1, *_CIFAR_SHAPE), records[:, 0])


def _read_idx(path: Path) -> Array:
    try:
        raw: Array = np.asarray(np.memmap(path, np.uint8, "r"))
        if raw[:2].tobytes() == b"\x1f\x8b":
            raw = np.frombuffer(gzip.decompress(raw.data), np.uint8)
        zero, also_zero, type_code, axes = raw[:4].tolist()
        if zero or also_zero or not axes:
            raise ValueError
        data_start = 4 + 4 * axes
        shape = raw[4:data_start].view(">u4").tolist()
        return raw[data_start:].view(_IDX_TYPES[type_code]).reshape(shape)
    except (ValueError, KeyError, EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is cut short, or is not an IDX file. Fetch it again.") from None


class Dummy(Reader):
    """A random sample is a window on one buffer of noise, so it costs no more than a copy."""

    def __init__(self, source: DataSource) -> None:
        self._size = DUMMY_SAMPLES[source.phase]
        self._shapes = source.shapes * (len(source.tops) if len(source.shapes) == 1 else 1)
        fillers = source.fillers or (Filler(),)
        fillers *= len(self._shapes) if len(fillers) == 1 else 1
        self._windows = [
            _windows(filler, math.prod(shape), top)
            for top, (filler, shape) in enumerate(zip(fillers, self._shapes, strict=True))
        ]

    def __len__(self) -> int:
        return self._size

    def read(self, samples: Indices) -> list[Column]:
        starts = (hashed(samples, self._size) % np.uint64(_NOISE_WINDOWS)).astype(np.int64)
        return [
            windows[starts].reshape(len(samples), *shape)
            for windows, shape in zip(self._windows, self._shapes, strict=True)
        ]


def _windows(filler: Filler, width: int, seed: int) -> Array:
    random = np.random.RandomState(seed)  # the generator whose stream NumPy never changes
    count = width + _NOISE_WINDOWS
    noise: Array
    if filler.type == "gaussian":
        noise = random.normal(filler.mean, filler.std, count)
    elif filler.type == "uniform":
        noise = random.uniform(filler.min, filler.max, count)
    elif filler.type == "label":
        noise = random.randint(int(filler.min), int(filler.max) + 1, count)
    else:
        noise = np.full(count, filler.value)
    return np.lib.stride_tricks.sliding_window_view(noise.astype(np.float32), width)
