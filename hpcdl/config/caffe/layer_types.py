"""Which layer types exist, known without torch so that a net is checked before it is queued."""

import re
from typing import Any

from hpcdl.base.errors import InputError, suggest

ENTRY_POINT_GROUP = "hpcdl.layers"

# Their tops are the net's inputs.
DATA_TYPES = frozenset(
    {"CoSData", "Data", "HDF5Data", "ImageData", "Input", "MemoryData", "WindowData"}
)
LOSS_TYPES = frozenset(
    """ContrastiveLoss EuclideanLoss HingeLoss InfogainLoss MultinomialLogisticLoss
    SigmoidCrossEntropyLoss SoftmaxWithLoss""".split()  # noqa: SIM905
)
# `register_layer` adds to it.
COMPUTED_TYPES = set(LOSS_TYPES) | set(
    """AbsVal Accuracy ArgMax BatchNorm BatchReindex Bias BNLL Clip Concat Convolution Crop
    Deconvolution Dropout DummyData Eltwise ELU Embed Exp Filter Flatten Im2col InnerProduct
    IntelPack IntelUnpack Log LRN LSTM MVN Parameter Pooling Power PReLU Reduction ReLU Reshape RNN
    Scale Sigmoid Silence Slice Softmax Split SPP Swish TanH Threshold Tile""".split()  # noqa: SIM905
)
BUILT_IN_TYPES = DATA_TYPES | COMPUTED_TYPES
COMPUTED_TYPES |= {"Permute", "SparseInnerProduct"}  # not Caffe's: see nets/layers/sparse.py

_UNSUPPORTED = {
    "HDF5Output": "Remove it, and save blobs with `hpcdl features`.",
    "Python": "It needs pycaffe. Port it to a subclass of hpcdl.Layer (see docs/caffe.md).",
}


def is_python_name(text: str) -> bool:
    """Whether `text` has the form `my_pkg.module:name`."""
    return bool(re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", text))


def installed_layers() -> dict[str, Any]:
    """The entry points of the layer types that other packages offer."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def check_layer_type(kind: str, place: str) -> None:
    if kind in COMPUTED_TYPES or kind in DATA_TYPES or is_python_name(kind):
        return
    if kind in _UNSUPPORTED:
        raise InputError(f"{place}: layer type '{kind}' is not supported. {_UNSUPPORTED[kind]}")
    if kind not in (installed := installed_layers()):
        hint = suggest(kind, [*COMPUTED_TYPES, *DATA_TYPES, *installed])
        raise InputError(
            f"{place}: unknown layer type '{kind[:80]}'. {hint} "
            "docs/caffe.md shows how to add a type of your own."
        )
