"""Labels and word numbers are checked before they leave the host. `meta` stands in for a GPU."""

import pytest
import torch

from hpcdl.base.errors import InputError
from hpcdl.config.training import model_source
from hpcdl.nets.build import build_net

ELSEWHERE = torch.device("meta")


def moved(model, top, value):
    net = build_net(model_source(model, "TRAIN"))
    batch = {name: torch.zeros(shape) for name, shape in net.input_shapes.items()}
    batch[top].view(-1)[-1] = value
    return net.moved(batch, ELSEWHERE)


@pytest.mark.parametrize(
    ("model", "top", "last", "message"),
    [
        ("sentiment_lstm", "label", 1, "has classes 0 to 1"),
        ("sentiment_lstm", "words", 19999, "allows 0 to 19999"),  # through a Permute
        ("tests.train.modules:small", "label", 9, "scores classes 0 to 9"),
    ],
)
def test_only_indices_in_range_are_moved(model, top, last, message):
    assert moved(model, top, last)[top].is_meta
    for wrong in (-1, last + 1):
        with pytest.raises(InputError, match=message):
            moved(model, top, wrong)


def test_an_ignored_label_is_moved(tmp_path):
    (tmp_path / "net.prototxt").write_text("""
        layer { name: "in" type: "Input" top: "scores" top: "label"
                input_param { shape { dim: 2 dim: 3 } shape { dim: 2 } } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss"
                loss_param { ignore_label: 255 } }
    """)
    assert moved("net.prototxt", "label", 255)["label"].is_meta
    assert moved("tests.train.modules:small", "label", -100)["label"].is_meta
