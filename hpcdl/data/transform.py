"""Caffe's transformation of a batch: crop, subtract the mean, mirror, scale."""

import numpy as np

from hpcdl.base.errors import InputError
from hpcdl.config.datasets import DataSource
from hpcdl.data.order import hashed
from hpcdl.data.reader import Array, Column


class Transformer:
    """Turns stored samples into float32. Images leave as (N, C, H, W) over channels-last memory."""

    def __init__(self, source: DataSource, first: Array, mean_image: Array | None) -> None:
        self._source = source
        self._transform = transform = source.transform
        self._stored_shape = first.shape
        self.shape: tuple[int, ...] = first.shape
        self._mean = mean_image
        self._mean_is_image = mean_image is not None
        if mean_image is not None and transform.mean_values:
            raise InputError("a data layer has both mean_file and mean_value. Keep one.")
        if mean_image is not None and mean_image.shape != first.shape:
            raise InputError(
                f"the mean {transform.mean_file} is {_size(mean_image.shape)}, but the samples "
                f"of {source.path} are {_size(first.shape)}. Make one with `hpcdl data mean`."
            )
        if transform.mean_values:
            channels = first.shape[0] if first.ndim else 1
            if len(transform.mean_values) not in (1, channels):
                raise InputError(
                    f"there are {len(transform.mean_values)} mean values, but {source.path} has "
                    f"{channels} channels. Give one, or one a channel."
                )
            self._mean = np.array(transform.mean_values, np.float32)
            self._mean = self._mean.reshape(-1, *[1] * (first.ndim - 1))
        if first.ndim != 3 and (transform.crop_size or transform.mirror):
            raise InputError(f"{source.path} does not hold images. Remove crop_size and mirror.")
        if transform.crop_size:
            self.shape = (first.shape[0], transform.crop_size, transform.crop_size)
            self._check(first)

    def __call__(self, samples: Column, places: range, seed: int) -> Array:
        """`places` are the samples' places in the stream, which decide crops and mirrors."""
        transform = self._transform
        if transform.crop_size or transform.mirror or isinstance(samples, list):
            batch = empty_batch(len(samples), self.shape)
            draws = hashed(np.arange(places.start, places.stop), seed, 0).tolist()
            for sample, draw, row in zip(samples, draws, batch, strict=True):
                self._fill(row, sample, draw)
            return batch
        self._check(samples[0])
        values = samples.astype(np.float32)
        if self._mean is not None:
            values -= self._mean
        if transform.scale != 1:
            values *= np.float32(transform.scale)
        return channels_last(values)

    def _fill(self, row: Array, sample: Array, draw: int) -> None:
        self._check(sample)
        mean = self._mean
        if crop := self._transform.crop_size:
            spare_rows, spare_columns = sample.shape[1] - crop, sample.shape[2] - crop
            if self._source.phase == "train":
                top, left = (draw >> 32) % (spare_rows + 1), (draw >> 1 & 0x7FFFFFFF)
                left %= spare_columns + 1
            else:
                top, left = spare_rows // 2, spare_columns // 2
            window = np.s_[:, top : top + crop, left : left + crop]
            sample = sample[window]
            if mean is not None and self._mean_is_image:
                mean = mean[window]
        values = sample.astype(np.float32, order="C")
        if mean is not None:
            values -= mean
        if self._transform.scale != 1:
            values *= np.float32(self._transform.scale)
        if self._transform.mirror and draw & 1:
            values = values[..., ::-1]
        if row.ndim == 3 and len(row) <= 4:
            for channel, plane in enumerate(values):  # long inner loops, not loops of three
                row[channel] = plane
        else:
            row[...] = values

    def _check(self, sample: Array) -> None:
        crop = self._transform.crop_size
        if crop and min(sample.shape[1:]) < crop:
            raise InputError(
                f"{self._source.path} has an image of {_size(sample.shape)}, smaller than "
                f"crop_size {crop}. Lower that, or use `hpcdl data pack --resize`."
            )
        any_size_will_do = crop and not self._mean_is_image
        axes = 1 if any_size_will_do else None
        if sample.shape[:axes] != self._stored_shape[:axes]:
            raise InputError(
                f"{self._source.path} has samples of both {_size(self._stored_shape)} and "
                f"{_size(sample.shape)}. Give them one size with `hpcdl data pack --resize`."
            )


def empty_batch(rows: int, shape: tuple[int, ...]) -> Array:
    if len(shape) != 3:
        return np.empty((rows, *shape), np.float32)
    return np.empty((rows, *shape[1:], shape[0]), np.float32).transpose(0, 3, 1, 2)


def channels_last(batch: Array) -> Array:
    if batch.ndim != 4:
        return batch
    rows, channels, height, width = batch.shape
    if channels == 1:  # the same memory, but PyTorch tells the formats apart by the strides
        return batch.reshape(rows, height, width, 1).transpose(0, 3, 1, 2)
    result = empty_batch(rows, batch.shape[1:])
    for channel in range(channels):
        result[:, channel] = batch[:, channel]
    return result


def _size(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
