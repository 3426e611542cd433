"""A net's input shapes: from its data where that is here, else as declared or assumed."""

from collections.abc import Mapping

from hpcdl.config import urls
from hpcdl.config.datasets import check_source
from hpcdl.config.net import NetSource, Shape, describe
from hpcdl.config.net_inputs import Inputs, assume_inputs, data_source
from hpcdl.data.feed import Feed
from hpcdl.errors import InputError


def probe_inputs(source: NetSource, given: Mapping[str, Shape] | None = None) -> Inputs:
    if source.factory:
        return Inputs(dict(given or {}), [])
    description, known = describe(source), {}
    for layer in description.data_layers:
        if layer.type in ("DummyData", "Input"):
            continue
        feed = data_source(layer, source.path)
        if not feed.path or urls.is_url(feed.path):
            continue
        try:
            check_source(feed)
        except InputError:
            continue
        known |= {top: (feed.batch_size, *shape) for top, shape in Feed(feed).shapes.items()}
    return assume_inputs(description, known | dict(given or {}))
