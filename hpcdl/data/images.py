"""Image files, decoded as Caffe does: (C, H, W) bytes in BGR order."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hpcdl.base.errors import InputError
from hpcdl.config import urls
from hpcdl.data.image_lists import ImageList
from hpcdl.data.order import Indices
from hpcdl.data.reader import Array, Column, Reader, stacked

_GRAY_MODES = ("1", "L", "LA", "I", "I;16", "F")
_SURVEYED_IMAGES = 32


class UnreadableImage(Exception):
    """The message is the reason."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    color: bool | None = None  # None: as the file has it
    size: tuple[int, int] | None = None  # height, width

    def image(self, encoded: bytes) -> Image.Image:
        try:
            image: Image.Image = Image.open(io.BytesIO(encoded))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
        except UnidentifiedImageError:
            raise UnreadableImage("not an image") from None
        except Exception as error:  # each of Pillow's decoders has its own exceptions
            raise UnreadableImage(str(error)) from None
        color = image.mode not in _GRAY_MODES if self.color is None else self.color
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode != (mode := "RGB" if color else "L"):
            image = image.convert(mode)
        if self.size and self.size != (image.height, image.width):
            # Unlike `resize` this does not blur first, and nor does Caffe's OpenCV.
            whole = (0, 0, image.width, image.height)
            image = image.transform(
                self.size[::-1], Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR
            )
        return image

    def array(self, encoded: bytes) -> Array:
        return planes(self.image(encoded))


def planes(image: Image.Image) -> Array:
    pixels = np.asarray(image)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)[::-1]


def read_file(location: str) -> bytes:
    try:
        if urls.is_url(location):
            return bytes(urls.remote(location, lambda system, path: system.cat_file(path)))
        with open(location, "rb") as file:
            return file.read()
    except OSError as error:
        raise UnreadableImage(error.strerror or "no such file") from None


def has_color(images: ImageList) -> bool:
    """Whether any image is in colour, judged from a few spread over the list."""
    for index in range(0, len(images), max(1, len(images) // _SURVEYED_IMAGES)):
        try:
            if Decoder().image(read_file(images.location(index))).mode == "RGB":
                return True
        except UnreadableImage:
            continue
    return False


class ImageFiles(Reader):
    costly = True

    def __init__(self, images: ImageList, decoder: Decoder) -> None:
        self._images = images
        self._decoder = decoder

    def __len__(self) -> int:
        return len(self._images)

    def read(self, samples: Indices) -> list[Column]:
        indices = samples.tolist()
        labels = np.array([self._images.labels[index] for index in indices])
        return [stacked([self._load(self._images.location(index)) for index in indices]), labels]

    def ids(self, samples: Indices) -> list[str]:
        return [self._images.name(index) for index in samples.tolist()]

    def _load(self, location: str) -> Array:
        try:
            return self._decoder.array(read_file(location))
        except UnreadableImage as error:
            raise InputError(
                f"cannot read the image {location}: {error}. "
                "`hpcdl data pack` lists such images, and leaves them out."
            ) from None
