"""Which sample stands at each place in the stream: a function of the seed and the place alone."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_BLOCK = 4096  # places shuffled at a time, so that a step only slices


def rank_slice(total: int, rank: int, ranks: int) -> range:
    """A rank's contiguous share of `total` rows; the first ranks take the odd ones."""
    each, odd = divmod(total, ranks)
    start = rank * each + min(rank, odd)
    return range(start, start + each + (rank < odd))


def hashed(values: NDArray[np.integer], *keys: int) -> NDArray[np.uint64]:
    """64 well-mixed bits for each value (SplitMix64), the same on every NumPy version."""
    bits = values.astype(np.uint64)
    for key in keys:
        bits += np.uint64((key + 1) * 0x9E3779B97F4A7C15 % (1 << 64))
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
    return bits


def permuted(places: Indices, size: int, *keys: int) -> Indices:
    """A keyed permutation of range(size) at `places`, in memory that does not grow with size."""
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    key = int(hashed(np.zeros(1, np.int64), *keys)[0])
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):  # a Feistel network; what lands outside the range goes round again
        left, right = values[pending] >> shift, values[pending] & mask
        for turn in range(6):
            left, right = right, left ^ (hashed(right, key + turn) & mask)
        values[pending] = (left << shift) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def stream_samples(places: range, size: int, seed: int | None) -> Indices:
    """Epoch after epoch of the whole set: in order, or with a seed each in an order of its own."""
    if seed is None or not places:
        return np.arange(places.start, places.stop, dtype=np.int64) % size
    pieces = []
    place = places.start
    while place < places.stop:
        epoch, offset = divmod(place, size)
        block, first = divmod(offset, _BLOCK)
        pieces.append(_shuffled_block(size, seed, epoch, block)[first:][: places.stop - place])
        place += len(pieces[-1])
    return np.concatenate(pieces)


@lru_cache(maxsize=8)
def _shuffled_block(size: int, seed: int, epoch: int, block: int) -> Indices:
    return permuted(np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK)), size, seed, epoch)


def lane_span(rows: range, global_batch: int, size: int) -> range:
    """The samples that `lane_samples` draws these rows from, before shuffling inside parts."""
    if not rows:
        return range(0)
    last_start = (rows.stop - 1) * size // global_batch
    stop = max(rows.stop * size // global_batch, last_start + 1)
    return range(rows.start * size // global_batch, stop)


def lane_samples(
    step: int, rows: range, global_batch: int, part_starts: Indices, seed: int | None
) -> Indices:
    """The order for staged parts: each row of the global batch keeps to its own stretch.

    A node's rows then need only a few of the parts, and yet the batch does not depend on how
    its rows are shared out. `part_starts` ends with the size of the whole set.
    """
    size = int(part_starts[-1])
    epoch, turn = divmod(step, -(-size // global_batch))
    edges = np.arange(rows.start, rows.stop + 1, dtype=np.int64) * size // global_batch
    samples: Indices = edges[:-1] + turn % np.maximum(np.diff(edges), 1)
    if seed is not None:
        parts = np.searchsorted(part_starts, samples, side="right") - 1
        for part in np.unique(parts).tolist():
            start, stop = part_starts[part : part + 2].tolist()
            inside = samples[parts == part] - start
            samples[parts == part] = start + permuted(inside, stop - start, seed, epoch, part)
    return samples
