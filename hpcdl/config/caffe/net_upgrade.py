"""Caffe's older net syntaxes, rewritten in the present one."""

from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.config.caffe.layer_types import COMPUTED_TYPES, DATA_TYPES
from hpcdl.config.caffe.schema import enum_name, message_class

_V1_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def upgrade_v1_layer(old: Any) -> Any:
    """`layers { type: RELU blobs_lr: 1 }` as `layer { type: "ReLU" param { lr_mult: 1 } }`."""
    new = message_class("LayerParameter")()
    for field, value in old.ListFields():
        if field.name == "type":
            new.type = _present_type(enum_name(old, "type"))
        elif field.name == "name":
            new.name = value
        elif field.name in _V1_PARAM_FIELDS:
            for index, item in enumerate(value):
                spec = new.param[index] if index < len(new.param) else new.param.add()
                setattr(spec, _V1_PARAM_FIELDS[field.name], item)
        else:
            getattr(new, field.name).MergeFrom(value)
    return new


def _present_type(old: str) -> str:
    types = {kind.upper(): kind for kind in [*COMPUTED_TYPES, *DATA_TYPES, "HDF5Output"]}
    types["SOFTMAXLOSS"] = "SoftmaxWithLoss"
    return types.get(old.replace("_", ""), old)


def upgrade_transform(layer: Any) -> None:
    """Move the transform that old nets keep in `data_param` to `transform_param`."""
    for block in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for name in ("scale", "mean_file", "crop_size", "mirror"):
            if block.HasField(name):
                setattr(layer.transform_param, name, getattr(block, name))
                block.ClearField(name)


def input_layer(net: Any, place: str) -> Any:
    """The Input layer that a net's `input`, `input_shape` and `input_dim` fields stand for."""
    layer = message_class("LayerParameter")(name="input", type="Input", top=net.input)
    if net.input_shape:
        complete = len(net.input_shape) == len(net.input) and not net.input_dim
        layer.input_param.shape.extend(net.input_shape)
    else:
        complete = len(net.input_dim) == 4 * len(net.input)
        for start in range(0, len(net.input_dim), 4):
            layer.input_param.shape.add(dim=net.input_dim[start : start + 4])
    if not complete:
        raise InputError(f"{place}: give each input one input_shape, or four input_dim lines.")
    return layer
