"""A source's description -> the reader of its format."""

from pathlib import Path

from hpcdl.config.datasets import DataSource, check_source
from hpcdl.config.layouts import find_layout, idx_labels_of
from hpcdl.data import arrays
from hpcdl.data.reader import Array, Reader


def open_reader(source: DataSource) -> Reader:
    check_source(source)
    if source.kind == "dummy":
        return arrays.Dummy(source)
    part = find_layout(source.path, source.kind, source.phase).parts[0]
    return arrays.open_idx(Path(part), Path(idx_labels_of(part)))


def read_mean_image(source: DataSource) -> Array | None:
    return None
