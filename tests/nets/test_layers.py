"""Behaviour that the forward goldens do not reach: gradients, randomness, rarer layers."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import hpcdl
from hpcdl.base.errors import InputError
from hpcdl.config.caffe.net import NetSource
from hpcdl.nets.build import build_net
from hpcdl.nets.layer import Step


def net_of(layers, phase="TEST", seed=0, **inputs):
    text = "".join(
        f'input: "{name}" input_shape {{ dim: {list(x.shape)} }} ' for name, x in inputs.items()
    )
    return build_net(NetSource(path="n.prototxt", text=f"{text}\n{layers}", phase=phase), seed=seed)


def layer(kind, settings="", bottoms="x", top="y"):
    wires = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f'layer {{ name: "{top}" type: "{kind}" {wires} top: "{top}" {settings} }}\n'


def apply(kind, settings="", **inputs):
    return net_of(layer(kind, settings, " ".join(inputs)), **inputs)(inputs)["y"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("beta", [0.75, 0.4])
@pytest.mark.parametrize("region", ["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
def test_lrn_and_its_gradient_follow_the_formula(region, beta):
    x = torch.randn(5, 8, 64, 64, requires_grad=True)  # several slices
    y = apply("LRN", f"lrn_param {{ local_size: 3 beta: {beta} k: 2 norm_region: {region} }}", x=x)
    if region == "WITHIN_CHANNEL":
        expected = x * (1 + functional.avg_pool2d(x * x, 3, 1, 1)) ** -beta
    else:
        expected = functional.local_response_norm(x, 3, 1, beta, 2)
    grad = torch.randn_like(x)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, x, grad), torch.autograd.grad(expected, x, grad))


def test_pooling_follows_the_rule_for_every_small_window():
    for size, kernel, stride, pad in itertools.product((5, 6), (2, 3), (1, 2, 3), (0, 1, 2)):
        count = math.ceil((size + 2 * pad - kernel) / stride) + 1
        count -= pad > 0 and (count - 1) * stride >= size + pad
        starts = [i * stride - pad for i in range(count)]
        if pad >= kernel or starts[-1] >= size:
            continue
        x = torch.randn(1, 2, size, size)
        window = f"kernel_size: {kernel} stride: {stride} pad: {pad}"
        top, mean = (
            apply("Pooling", f"pooling_param {{ pool: {m} {window} }}", x=x) for m in ("MAX", "AVE")
        )
        assert top.shape == mean.shape == (1, 2, count, count)
        for (i, row), (j, column) in itertools.product(enumerate(starts), repeat=2):
            part = x[0, :, max(row, 0) : row + kernel, max(column, 0) : column + kernel]
            area = min(kernel, size + pad - row) * min(kernel, size + pad - column)
            assert_close(top[0, :, i, j], part.amax((1, 2)))
            assert_close(mean[0, :, i, j], part.sum((1, 2)) / area)


def test_dropout_depends_on_the_sample_and_not_on_the_split():
    x = torch.ones(12, 4, 16, 16)
    net = net_of(layer("Dropout", "dropout_param { dropout_ratio: 0.25 }"), "TRAIN", x=x)
    whole = net({"x": x}, Step(7, range(12)))["y"]
    assert_close(net({"x": x[:5]}, Step(7, range(7, 12)))["y"], whole[7:])
    assert_close(whole.unique(), torch.tensor([0, 4 / 3]))
    assert (whole == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    for first, second in [(whole, net({"x": x}, Step(8))["y"]), (whole[1:], whole[:-1])]:
        assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(1 / 16, abs=0.01)


def test_relu_never_overwrites_what_something_else_reads():
    x = torch.randn(3, 4)
    text = layer(
        "InnerProduct",
        'inner_product_param { num_output: 5 weight_filler { type: "xavier" } }',
        top="a",
    )
    text += layer("ReLU", "", "a", "b") + layer("Eltwise", "", "a b") + layer("ReLU", top="c")
    net, before = net_of(text, x=x), x.clone()
    a = x @ net.params[0].tensor.t()
    assert_close(net.run({"x": x}, ["y", "c"])["y"], a + a.relu())
    assert_close(x, before)


def test_tallies_add_up_over_uneven_batches():
    x, label = torch.randn(9, 4), torch.tensor([0, 1, 1, 1, 2, 3, 0, 2, 1])
    text = layer("Accuracy", "accuracy_param { ignore_label: 1 }", "x label", "accuracy")
    text += layer("SoftmaxWithLoss", "loss_param { ignore_label: 1 }", "x label", "loss")
    net = net_of(text, x=x, label=label)
    parts = [net.tally({"x": x[s], "label": label[s]}) for s in (slice(4), slice(4, 9))]
    for name in ("accuracy", "loss"):
        ratio = sum(p[name].total for p in parts) / sum(p[name].divisor for p in parts)
        assert_close(ratio.float(), net({"x": x, "label": label})[name])


def test_a_floored_loss_keeps_its_gradient():
    x = torch.tensor([[200.0, 0.0]], requires_grad=True)
    loss = apply("SoftmaxWithLoss", x=x, label=torch.ones(1))
    assert loss.item() == pytest.approx(87.3365)
    assert_close(torch.autograd.grad(loss, x)[0], torch.tensor([[1.0, -1.0]]))


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("IntelPack", "", lambda x: x),
        ("Tile", "tile_param { tiles: 2 }", lambda x: torch.cat([x, x], 1)),
        ("Threshold", "", lambda x: (x > 0).float()),
        ("Clip", "clip_param { min: 0 max: 1 }", lambda x: x.clamp(0, 1)),
        ("Swish", "", functional.silu),
        ("MVN", "", lambda x: functional.instance_norm(x, eps=0)),
        ("ArgMax", "argmax_param { axis: 1 }", lambda x: x.argmax(1, keepdim=True).float()),
        ("Reduction", "reduction_param { operation: ASUM axis: 2 }", lambda x: x.abs().sum((2, 3))),
        (
            "SPP",
            "spp_param { pyramid_height: 2 }",
            lambda x: torch.cat([x.amax((2, 3)), functional.max_pool2d(x, 2).flatten(1)], 1),
        ),
    ],
)
def test_simple_layers(kind, settings, expected):
    x = torch.randn(2, 3, 4, 4)
    assert_close(apply(kind, settings, x=x), expected(x))


@pytest.mark.parametrize(("filler", "deviation"), [("xavier", 0.1), ("msra", 0.02**0.5)])
def test_fillers_are_seeded_and_scaled_by_fan_in(filler, deviation):
    settings = f'inner_product_param {{ num_output: 400 weight_filler {{ type: "{filler}" }} }}'
    first, again, other = (
        net_of(layer("InnerProduct", settings), seed=seed, x=torch.zeros(1, 100)).weights()["y.0"]
        for seed in (1, 1, 2)
    )
    assert first.equal(again) and not first.equal(other)
    assert first.std() == pytest.approx(deviation, rel=0.02)


def test_a_users_layer():
    @hpcdl.register_layer("Twice")
    class Twice(hpcdl.Layer):
        def forward(self, x):
            return torch.cat([x, x], 1)

    assert net_of(layer("Twice"), x=torch.ones(2, 3)).blob_shapes["y"] == (2, 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Convolutoin"), "Did you mean 'Convolution'"),
        (layer("Normalize", "norm_param { }"), "unknown layer type 'Normalize'"),
        (layer("Pooling", "pooling_param { kernel_sise: 2 }"), "Did you mean 'kernel_size'"),
        (layer("ReLU", bottoms="z"), "has the top 'z'"),
        (layer("InnerProduct"), "set num_output"),
        (layer("Convolution", "convolution_param { num_output: 1 kernel_size: 9 }"), "too small"),
        (layer("Reshape", "reshape_param { shape { dim: 7 } }"), "Check its settings"),
        (layer("Python"), "needs pycaffe"),
    ],
)
def test_mistakes_name_their_line(text, message):
    with pytest.raises(InputError, match=f"n.prototxt:2: .*{message}"):
        net_of(text, x=torch.zeros(1, 1, 4, 4))


def test_a_field_without_effect_is_a_warning():
    net = net_of(layer("ReLU", "relu_param { engine: MKL2017 }"), x=torch.zeros(1))
    assert list(net.warnings) == ["n.prototxt:2: engine has no effect here."]
