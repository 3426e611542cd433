"""Which part of each image a batch takes, and at what size."""

import math

import numpy as np

from hpcdl.data.order import hashed
from hpcdl.data.reader import Array

# The random resized crop of Inception, with torchvision's limits.
_LEAST_AREA = 0.08
_WIDEST_RATIO = 4 / 3
_TRIES = 10

Sides = tuple[int, int]  # height, width


def crop_corner(sides: Sides, crop: int, draw: int | None) -> Sides:
    """Where the crop begins: as the draw says, or in the centre."""
    spare_rows, spare_columns = sides[0] - crop, sides[1] - crop
    if draw is None:
        return spare_rows // 2, spare_columns // 2
    return (draw >> 32) % (spare_rows + 1), (draw >> 1 & 0x7FFFFFFF) % (spare_columns + 1)


def random_window(image: Array, draw: int) -> Array:
    """A part of random area and aspect ratio."""
    height, width = image.shape[1:]
    uniform = (hashed(np.arange(4 * _TRIES), draw) >> np.uint64(11)) * 2.0**-53
    for size, shape, down, across in uniform.reshape(_TRIES, 4).tolist():
        area = height * width * (_LEAST_AREA + size * (1 - _LEAST_AREA))
        ratio = _WIDEST_RATIO ** (2 * shape - 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
            break
    else:
        rows = min(height, round(width * _WIDEST_RATIO))
        columns = min(width, round(height * _WIDEST_RATIO))
        top, left = (height - rows) // 2, (width - columns) // 2
    return image[:, top : top + rows, left : left + columns]


def with_shorter_side(sides: Sides, length: int) -> Sides:
    return sides[0] * length // min(sides), sides[1] * length // min(sides)


def resized(image: Array, sides: Sides, corner: Sides = (0, 0), crop: int = 0) -> Array:
    """Bilinear and antialiased, as torchvision's is. With `crop`, only that part is computed."""
    from PIL import Image

    rows, columns = (crop, crop) if crop else sides
    (top, left), (height, width) = corner, image.shape[1:]
    box = (
        left * width / sides[1],
        top * height / sides[0],
        (left + columns) * width / sides[1],
        (top + rows) * height / sides[0],
    )
    kind = np.uint8 if image.dtype == np.uint8 else np.float32
    planes = (Image.fromarray(np.ascontiguousarray(plane, kind)) for plane in image)
    return np.stack(
        [np.asarray(x.resize((columns, rows), Image.Resampling.BILINEAR, box)) for x in planes]
    )
