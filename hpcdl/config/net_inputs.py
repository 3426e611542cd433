"""What a net's data layers feed it: their sources, and their shapes when the data is absent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from hpcdl.config import urls
from hpcdl.config.datasets import DataSource, Filler, Kind, Transform
from hpcdl.config.layer_checks import own_block
from hpcdl.config.net import LayerSpec, NetDescription, Shape

_KINDS: dict[str, Kind] = {"HDF5Data": "hdf5", "ImageData": "image_list"}
# A database's name usually tells what is in it.
_USUAL_SHAPES = {
    "mnist": (1, 28, 28),
    "cifar": (3, 32, 32),
    "svhn": (3, 32, 32),
    "ilsvrc": (3, 256, 256),
    "imagenet": (3, 256, 256),
}


class Inputs(NamedTuple):
    shapes: dict[str, Shape]  # with the batch axis
    assumptions: list[str]  # sentences for the user, about shapes that the net does not state


def data_source(layer: LayerSpec, net_path: str) -> DataSource:
    """The layer's feed. Nothing is read, and the data need not exist."""
    block, folder = own_block(layer.settings), Path(net_path).parent
    declared = _declared_shapes(layer)
    values: dict[str, Any] = {
        "phase": "train" if layer.phase == "TRAIN" else "test",
        "tops": layer.tops,
        "shapes": tuple(shape[1:] for shape in declared),
        "batch_size": declared[0][0]
        if declared and declared[0]
        else getattr(block, "batch_size", 1),
    }
    if layer.type == "DummyData":
        fillers = tuple(_filler(layer, filler) for filler in block.data_filler)
        return DataSource(kind="dummy", fillers=fillers, **values)
    if layer.type not in ("HDF5Data", "Input"):
        values["transform"] = _transform(layer.settings.transform_param, folder)
    if layer.type == "Data" and block.force_encoded_color:
        values["transform"] = replace(values["transform"], force_color=True)
    if layer.type in ("CoSData", "Input", "WindowData") or not block.source:
        return DataSource(kind="input", **values)
    if layer.type == "ImageData":
        values |= {name: getattr(block, name) for name in ("new_height", "new_width", "is_color")}
        values["root_folder"] = block.root_folder and urls.resolve(block.root_folder, folder)
    return DataSource(
        kind=_KINDS.get(layer.type, "auto"),
        path=urls.resolve(block.source, folder),
        shuffle=getattr(block, "shuffle", False),
        **values,
    )


def assume_inputs(description: NetDescription, known: Mapping[str, Shape] | None = None) -> Inputs:
    """Each input's shape without reading any data: `known`, else declared, else guessed."""
    inputs = Inputs({}, [])
    known = known or {}
    for layer in description.data_layers:
        declared = [] if set(layer.tops) <= set(known) else _declared_shapes(layer)
        crop = layer.settings.transform_param.crop_size
        if layer.type == "MemoryData" and declared and crop:
            declared[0] = (*declared[0][:2], crop, crop)
        for index, top in enumerate(layer.tops):
            if top in known:
                shape = known[top]
            elif index < len(declared):
                shape = declared[index]
            else:
                batch = inputs.shapes[layer.tops[0]][0] if index else _batch_size(layer)
                shape = (batch, *_guess_sample(layer, index, description))
                if index == 0:
                    inputs.assumptions.append(
                        f"{layer.place}: without its data, '{top}' is taken to have shape {shape}."
                    )
            inputs.shapes[top] = shape
    return inputs


def dummy_shapes(layer: LayerSpec) -> list[Shape]:
    block = layer.settings.dummy_data_param
    if block.shape:
        return _one_each(layer, [tuple(shape.dim) for shape in block.shape])
    axes = (block.num, block.channels, block.height, block.width)
    return list(zip(*(_one_each(layer, list(axis)) for axis in axes), strict=True))


def _one_each(layer: LayerSpec, values: list[Any]) -> list[Any]:
    if len(values) not in (1, len(layer.tops)):
        raise layer.error("give one shape, or one for each top.")
    return values * len(layer.tops) if len(values) == 1 else values


def _declared_shapes(layer: LayerSpec) -> list[Shape]:
    block = own_block(layer.settings)
    shapes: list[Shape] = []
    if layer.type == "Input":
        shapes = _one_each(layer, [tuple(shape.dim) for shape in block.shape])
    elif layer.type == "DummyData":
        shapes = dummy_shapes(layer)
    elif layer.type == "MemoryData":
        shapes = [(block.batch_size, block.channels, block.height, block.width)]
    elif layer.type == "CoSData":
        sizes = [(top.channels, top.height, top.width) for top in block.top]
        shapes = [(block.batch_size, *(size or 1 for size in three)) for three in sizes]
    if any(size < 1 for shape in shapes for size in shape):
        raise layer.error(f"every dim must be above 0, but its shapes are {shapes}.")
    return shapes


def _batch_size(layer: LayerSpec) -> int:
    return int(own_block(layer.settings).batch_size)


def _guess_sample(layer: LayerSpec, index: int, description: NetDescription) -> Shape:
    readers = [item for item in description.layers if layer.tops[0] in item.bottoms]
    if layer.type == "HDF5Data" and any(reader.type == "Embed" for reader in readers):
        return (1,)  # one stream of words
    if index:
        return ()
    block, transform = own_block(layer.settings), layer.settings.transform_param
    hints = f"{block.source} {transform.mean_file} {description.name}".lower()
    channels, *sides = next((s for word, s in _USUAL_SHAPES.items() if word in hints), (3, 0, 0))
    if layer.type == "ImageData":
        channels = 3 if block.is_color else 1
        sides = [block.new_height or sides[0], block.new_width or sides[1]]
    if transform.force_color or transform.force_gray:
        channels = 3 if transform.force_color else 1
    if readers and readers[0].type == "Slice" and "siamese" in hints:
        channels *= len(readers[0].tops)
    if len(transform.mean_value) > 1:
        channels = len(transform.mean_value)
    if transform.crop_size:
        sides = [transform.crop_size] * 2
    if not all(sides):
        raise layer.error(
            "its data is not here, and nothing tells its shape. Fetch the data, set crop_size, "
            "or use a deploy net with an Input layer."
        )
    return (channels, *sides)


def _transform(block: Any, folder: Path) -> Transform:
    return Transform(
        scale=block.scale,
        mean_file=block.mean_file and urls.resolve(block.mean_file, folder),
        mean_values=tuple(block.mean_value),
        crop_size=block.crop_size,
        mirror=block.mirror,
        force_color=block.force_color,
        force_gray=block.force_gray,
    )


def _filler(layer: LayerSpec, block: Any) -> Filler:
    if block.type not in ("constant", "uniform", "gaussian"):
        raise layer.error(f"it cannot feed '{block.type}'. Use constant, uniform or gaussian.")
    return Filler(**{name: getattr(block, name) for name in Filler.__struct_fields__})
