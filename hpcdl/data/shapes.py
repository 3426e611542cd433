"""A net's input shapes, read from those of its data sources that are on this machine."""

from hpcdl.base.errors import InputError
from hpcdl.config import urls
from hpcdl.config.caffe.net import NetSource, Shape
from hpcdl.config.caffe.net_data import data_sources
from hpcdl.config.datasets import check_source
from hpcdl.data.feed import Feed


def shapes_in_data(net: NetSource) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for source in data_sources(net, "train" if net.phase == "TRAIN" else "test", None, check=False):
        if not source.path or urls.is_url(source.path):
            continue
        try:
            check_source(source)
        except InputError:
            continue  # the shape is then assumed, and the user is told
        shapes |= {top: (source.batch_size, *shape) for top, shape in Feed(source).shapes.items()}
    return shapes
