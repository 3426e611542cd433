"""Formats with a named column for each top: HDF5 and Parquet."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.base.errors import InputError, suggest
from hpcdl.config.datasets import DataSource
from hpcdl.data.images import Decoder, UnreadableImage
from hpcdl.data.order import Indices
from hpcdl.data.reader import Array, Column, Reader, stacked
from hpcdl.data.scratch import derived_file
from hpcdl.rank.environment import heartbeat

_ROWS_PER_BLOCK = 256


class Hdf5Reader(Reader):
    costly = True

    def __init__(self, file: Path, name: str, source: DataSource) -> None:
        import h5py

        try:
            contents = h5py.File(file, "r", locking=False)
        except OSError:
            raise InputError(f"{name} is cut short, or is not HDF5. Copy it again.") from None
        for top in source.tops:
            if not isinstance(contents.get(top), h5py.Dataset) or not contents[top].shape:
                raise InputError(f"{name} has no array '{top}'. {suggest(top, contents)}")
        self._columns = [contents[top] for top in source.tops]
        if len({len(column) for column in self._columns}) > 1:
            sizes = ", ".join(f"{top} {len(contents[top])}" for top in source.tops)
            raise InputError(f"{name}: the arrays need the same number of rows, but have {sizes}.")

    def __len__(self) -> int:
        return len(self._columns[0])

    def read(self, samples: Indices) -> list[Column]:
        rows, back = np.unique(samples, return_inverse=True)  # HDF5 reads in rising order only
        chosen = np.s_[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else rows
        return [column[chosen][back] for column in self._columns]


class ParquetReader(Reader):
    """Numbers, lists of numbers, or images as bytes, as in CaffeOnSpark's data frames."""

    costly = True

    def __init__(self, file: Path, name: str, source: DataSource, decoder: Decoder) -> None:
        self._name, self._source, self._decoder = name, source, decoder
        # Parquet has no random access, so the rows are laid out once as Arrow, on scratch.
        self._unpacked = derived_file(file, "arrow", lambda copy: _unpack(file, name, copy))
        count = self._blocks.num_record_batches
        self._starts = np.cumsum([0, *(len(self._blocks.get_batch(i)) for i in range(count))])
        self._names = self._blocks.schema.names
        for top in source.tops:
            if top not in self._names:
                raise InputError(f"{name} has no column '{top}'. {suggest(top, self._names)}")

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _blocks(self) -> Any:
        import pyarrow

        return pyarrow.ipc.open_file(pyarrow.memory_map(str(self._unpacked)))

    def release(self) -> bool:
        self.__dict__.pop("_blocks", None)
        return True

    def read(self, samples: Indices) -> list[Column]:
        rows = self._rows(samples)
        return [
            stacked([self._value(row, number, top) for row in rows])
            for number, top in enumerate(self._source.tops)
        ]

    def ids(self, samples: Indices) -> list[str] | None:
        return [str(row["id"]) for row in self._rows(samples)] if "id" in self._names else None

    def _rows(self, samples: Indices) -> list[dict[str, Any]]:
        blocks = np.searchsorted(self._starts, samples, side="right") - 1
        return [
            self._blocks.get_batch(block).slice(row, 1).to_pylist()[0]
            for block, row in zip(
                blocks.tolist(), (samples - self._starts[blocks]).tolist(), strict=True
            )
        ]

    def _value(self, row: dict[str, Any], number: int, top: str) -> Array:
        shape = self._source.shapes[number] if number < len(self._source.shapes) else ()
        stated = tuple(row.get(key) or 0 for key in ("channels", "height", "width"))
        cell = row[top]
        try:
            if cell is None:
                raise ValueError("a cell is empty")
            if not isinstance(cell, bytes):
                values = np.array(cell, np.float32)
                return values.reshape(shape) if values.size == math.prod(shape) else values
            for raw_shape in () if row.get("encoded") else (stated, shape):
                if len(cell) == math.prod(raw_shape):
                    return np.frombuffer(cell, np.uint8).reshape(raw_shape)
            return self._decoder.array(cell)
        except (UnreadableImage, ValueError, TypeError) as error:
            raise InputError(
                f"{self._name}: column '{top}' must hold numbers or images: {error}."
            ) from None


def _unpack(file: Path, name: str, copy: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        with pyarrow.ipc.new_file(str(copy), table.schema_arrow) as writer:
            for block in table.iter_batches(_ROWS_PER_BLOCK):
                writer.write_batch(block)
                heartbeat()
    except pyarrow.ArrowInvalid:
        raise InputError(f"{name} is cut short, or is not Parquet. Copy it again.") from None
