"""The shapes of a net's inputs: as declared or, with no data to look at, assumed."""

from collections.abc import Mapping
from typing import NamedTuple

from hpcdl.config.caffe.layer_checks import own_block
from hpcdl.config.caffe.net import LayerSpec, NetDescription, Shape

_USUAL_IMAGE = (3, 224, 224)
_IMAGES_BY_WORD = {"mnist": (1, 28, 28), "lenet": (1, 28, 28), "cifar": (3, 32, 32)}


class Inputs(NamedTuple):
    shapes: dict[str, Shape]  # with the batch axis
    assumed: list[str]  # the inputs whose shape is a guess

    def notice(self) -> str | None:
        """What to tell the user about the guesses."""
        guesses = [f"'{name}' is {'x'.join(map(str, self.shapes[name]))}" for name in self.assumed]
        return f"No data was read: assuming that {', '.join(guesses)}." if guesses else None


def assume_inputs(
    net: NetDescription, known: Mapping[str, Shape] | None = None, batch_size: int | None = None
) -> Inputs:
    """Every input's shape. `batch_size` replaces the net's own, in those that are not `known`."""
    known = known or {}
    inputs = Inputs({}, [])
    for layer in net.layers:
        if layer.type == "DummyData":  # it makes its own values, unless it is fed
            fed = batch_size or any(top in known for top in layer.tops)
            if not fed or not any(layer is other for other in feeding_layers(net)):
                continue
        elif not layer.is_data:
            continue
        shapes = declared_shapes(layer)
        if shapes is None:
            first = _guess_sample(net, layer)
            # Beside one stream of words, the other tops have a value for each word.
            samples = [first, *[first if first == (1,) else ()] * (len(layer.tops) - 1)]
            shapes = [(batch_size_of(layer), *sample) for sample in samples]
            inputs.assumed.extend(top for top in layer.tops[:1] if top not in known)
        for top, shape in zip(layer.tops, shapes, strict=True):
            if batch_size and shape[:1] == (batch_size_of(layer),):
                shape = (batch_size, *shape[1:])
            inputs.shapes[top] = known.get(top, shape)
    return inputs


def feeding_layers(net: NetDescription) -> list[LayerSpec]:
    """The data layers or, in a benchmark net that has none, the DummyData layers in their place."""
    dummies = [layer for layer in net.layers if layer.type == "DummyData" and layer.tops]
    if net.data_layers or not dummies:
        return net.data_layers
    batch = dummy_shapes(dummies[0])[0][:1]
    return [
        layer
        for layer in dummies
        if batch
        and all(shape[:1] == batch for shape in dummy_shapes(layer))
        and all(
            filler.type in ("constant", "uniform", "gaussian") and filler.sparse < 0
            for filler in layer.settings.dummy_data_param.data_filler
        )
    ]


def batch_size_of(layer: LayerSpec) -> int:
    if layer.type in ("Input", "DummyData"):
        return ((declared_shapes(layer) or [()])[0] or (1,))[0]
    return int(own_block(layer.settings).batch_size) or 1


def declared_shapes(layer: LayerSpec) -> list[Shape] | None:
    """Each top's shape, where the layer itself gives it."""
    block = own_block(layer.settings)
    if layer.type == "DummyData":
        return dummy_shapes(layer)
    if layer.type == "Input":
        return _one_each(layer, [tuple(shape.dim) for shape in block.shape] or [()])
    if layer.type == "MemoryData":
        crop = layer.settings.transform_param.crop_size
        samples = [(block.channels, crop or block.height, crop or block.width)]
    elif layer.type == "CoSData" and block.top and block.top[0].height:
        top = block.top[0]
        crop = top.transform_param.crop_size
        height, width = top.out_height or top.height, top.out_width or top.width
        samples = [(top.out_channels or top.channels or 1, crop or height, crop or width)]
    elif layer.type == "ImageData" and (
        block.new_height or layer.settings.transform_param.crop_size
    ):
        crop = layer.settings.transform_param.crop_size
        samples = [(3 if block.is_color else 1, crop or block.new_height, crop or block.new_width)]
    else:
        return None
    rest: list[Shape] = [()] * (len(layer.tops) - 1)
    return [(batch_size_of(layer), *sample) for sample in (*samples, *rest)]


def dummy_shapes(layer: LayerSpec) -> list[Shape]:
    block = layer.settings.dummy_data_param
    if block.shape:
        return _one_each(layer, [tuple(shape.dim) for shape in block.shape])
    axes = [block.num, block.channels, block.height, block.width]
    if any(len(sizes) not in (1, len(layer.tops)) for sizes in axes):
        raise layer.error("give it one shape, or one for each top.")
    return [tuple(sizes[i % len(sizes)] for sizes in axes) for i in range(len(layer.tops))]


def _one_each(layer: LayerSpec, shapes: list[Shape]) -> list[Shape]:
    if len(shapes) not in (1, len(layer.tops)):
        raise layer.error("give it one shape, or one for each top.")
    if any(size < 1 for shape in shapes for size in shape):
        raise layer.error("every dim must be above 0.")
    return shapes * len(layer.tops) if len(shapes) == 1 else shapes


def _guess_sample(net: NetDescription, layer: LayerSpec) -> Shape:
    reader = next((other for other in net.layers if layer.tops[0] in other.bottoms), layer)
    if reader.type in ("Embed", "LSTM", "RNN"):
        return (1,)
    transform = layer.settings.transform_param
    clues = f"{own_block(layer.settings).source} {transform.mean_file} {net.name}".lower()
    channels, *sizes = next(
        (shape for word, shape in _IMAGES_BY_WORD.items() if word in clues), _USUAL_IMAGE
    )
    if transform.force_gray or transform.force_color:
        channels = 3 if transform.force_color else 1
    if len(transform.mean_value) > 1:
        channels = len(transform.mean_value)
    elif reader.type == "Slice":  # a siamese net keeps a pair in one record
        channels *= len(reader.tops)
    return (channels, *(transform.crop_size or size for size in sizes))
