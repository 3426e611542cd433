"""Tables of features, as JSON lines or Parquet: a row a sample, a column a blob."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.base.errors import InputError, suggest
from hpcdl.config import urls
from hpcdl.data.lines import stream_lines
from hpcdl.data.reader import Array
from hpcdl.data.scratch import local_file

ROW_GROUP_BYTES = 32 << 20

# Some samples' ids, and for each column their values: (N,) or (N, width).
Block = tuple[list[str], Mapping[str, Array]]


def write_features(path: Path, blocks: Iterable[Block], file_format: str) -> None:
    if file_format == "parquet":
        _write_parquet(path, (_table(*block) for block in blocks))
        return
    with path.open("w", encoding="utf-8") as file:
        for ids, columns in blocks:
            cells = {name: _json_cells(values) for name, values in columns.items()}
            for row, sample in enumerate(ids):
                record = {"id": sample} | {name: cells[name][row] for name in cells}
                file.write(json.dumps(record, separators=(",", ":")) + "\n")


def read_columns(location: str, names: Sequence[str]) -> dict[str, Array]:
    """Whole columns from a file, or from a folder of parts such as Spark writes."""
    files = [f"{location}/{name}" for name in urls.names_in(location)] or [location]
    cells: dict[str, list[Any]] = {name: [] for name in names}
    for file in files:
        for columns in _read_blocks(local_file(file), file, list(cells)):
            for name, values in columns.items():
                cells[name].extend(values)
    try:
        return {name: np.array(values) for name, values in cells.items()}
    except ValueError:
        raise InputError(f"the rows of {location} differ in length. Extract them again.") from None


def _json_cells(values: Array) -> list[Any]:
    cells = values.astype(object)
    finite = np.isfinite(values)
    cells[~finite] = None  # JSON has no NaN
    if values.ndim == 1:  # a class is written 3, not 3.0
        whole = finite & (values == values.round())
        cells[whole] = values[whole].astype(np.int64)
    return list(cells.tolist())


def _table(ids: list[str], columns: Mapping[str, Array]) -> Any:
    import pyarrow

    arrays = {
        "id": pyarrow.array(
            [sample.encode(errors="backslashreplace") for sample in ids], pyarrow.string()
        )
    }
    for name, values in columns.items():
        arrays[name] = pyarrow.array(values.ravel())
        if values.ndim == 2:  # a plain list, which Spark reads, not a fixed-size one
            offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
            arrays[name] = pyarrow.ListArray.from_arrays(offsets, arrays[name])
    return pyarrow.table(arrays)


def _write_parquet(path: Path, tables: Iterator[Any]) -> None:
    import pyarrow
    import pyarrow.parquet

    pending = [next(tables)]
    pending_bytes = pending[0].nbytes
    with pyarrow.parquet.ParquetWriter(path, pending[0].schema) as writer:
        for table in tables:
            if pending_bytes > ROW_GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(pending))
                pending, pending_bytes = [], 0
            pending.append(table)
            pending_bytes += table.nbytes
        writer.write_table(pyarrow.concat_tables(pending))


def _read_blocks(path: Path, source: str, names: list[str]) -> Iterator[dict[str, Any]]:
    if path.is_file() and urls.read_start(str(path), 4) == b"PAR1":
        import pyarrow.parquet

        try:
            table = pyarrow.parquet.ParquetFile(path)
            _require_columns(names, table.schema_arrow.names, source)
            for block in table.iter_batches(1024, columns=names):
                yield {name: block[name].to_numpy(zero_copy_only=False) for name in names}
        except (pyarrow.ArrowInvalid, OSError):
            raise InputError(f"{source} is cut short or damaged. Extract it again.") from None
        return
    for number, line in stream_lines(path, "features file"):
        try:
            row = json.loads(line)
            _require_columns(names, row.keys(), f"{source}:{number}")
            yield {
                name: [np.array(cell, np.float32) if isinstance(cell := row[name], list) else cell]
                for name in names
            }
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"{source}:{number}: expected a row of features, as `hpcdl features` writes."
            ) from None


def _require_columns(names: list[str], present: Iterable[str], place: str) -> None:
    for name in names:
        if name not in present:
            raise InputError(f"{place}: there is no column '{name}'. {suggest(name, present)}")
