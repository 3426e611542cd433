"""Layers that run as one, or through cuDNN, give what they give one by one."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from hpcdl.config.training import model_source
from hpcdl.nets.build import build_net
from hpcdl.nets.layers.recurrent import LSTM
from tests.nets.test_kernels import assert_alike
from tests.nets.test_layers import layer, net_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FILLED = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("hpcdl.nets.layers.linear._LEAST_POOLED_ELEMENTS", 0)


def called(net, run):
    """The result of `run`, and the top of each layer that it called."""
    tops = {}
    for name, one in net.named_layers():
        one.register_forward_hook(lambda _, __, top, name=name: tops.update({name: top}))
    return run(), dict(tops)


def stem(x, kernel=3, stride=2, pad=0, mode="CEIL"):
    window = f"kernel_size: {kernel} stride: {stride} pad: {pad} round_mode: {mode}"
    filters = f"convolution_param {{ num_output: 5 kernel_size: 3 pad: 1 {FILLED} }}"
    text = layer("Convolution", filters, "x", "c")
    return net_of(text + layer("Pooling", f"pooling_param {{ {window} }}", "c"), x=x)


def test_a_first_convolution_with_its_pooling():
    cases = itertools.product((1, 3), (6, 7), (2, 3), (1, 2), (0, 1), ("CEIL", "FLOOR"))
    for channels, side, *window in cases:
        x = torch.randn(2, channels, side, 9)
        x[0, :, :5] = 0  # ties
        net = stem(x, *window)
        fused, tops = called(net, lambda: net.run({"x": x}, ["y"])["y"])  # noqa: B023
        assert ("y" not in tops) == net.layers[0].may_pool
        assert_alike(fused, net({"x": x})["y"], net.parameters())


def test_that_pooling_hides_no_nan_and_passes_on_a_gradient():
    x = torch.randn(2, 3, 6, 6, requires_grad=True)
    net = stem(x)
    assert_alike(net.run({"x": x}, ["y"])["y"], net({"x": x})["y"], [x])
    net.layers[0].weight.data[0] = torch.nan
    assert net.run({"x": x.detach()}, ["y"])["y"][:, 0].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize(
    ("scale", "fuses"),
    [("bias_term: true", True), ("", True), ("axis: 2", False), ("num_axes: 2", False)],
)
def test_batch_norm_with_its_scale(scale, fuses, phase, device):
    x = torch.randn(4, 3, 3, 5, device=device, requires_grad=True)
    settings = f'scale_param {{ {scale} filler {{ type: "gaussian" }} }}'
    text = layer("BatchNorm", "", "x", "n") + layer("Scale", settings, "n")
    net, apart = (net_of(text, phase, x=x).to(device) for _ in range(2))
    fused, tops = called(net, lambda: net.run({"x": x}, ["y"])["y"])
    assert ("y" not in tops) == fuses
    if device == "cuda" and phase == "TRAIN":
        assert "Cudnn" in tops["n"].grad_fn.name()
    apart({"x": x})
    assert_close(net.weights(), apart.weights())
    assert_alike(fused, net({"x": x})["y"], [x, *net.parameters()])
    assert_close(net.run({"x": x}, ["n", "y"])["n"], apart({"x": x})["n"])


def test_under_bf16_a_resnet_stays_in_bf16():
    shapes = {"data": (2, 3, 32, 32), "label": (2,)}
    net = build_net(model_source("cifar10_resnet", "TRAIN"), shapes)
    inputs = {name: torch.rand(shape) for name, shape in shapes.items()}
    with torch.autocast("cpu", torch.bfloat16):
        _, tops = called(net, lambda: net.loss(inputs))
    assert [name for name, top in tops.items() if top.dtype != torch.bfloat16] == ["pool", "loss"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("others", ["", "static", "h c", "static h c"])
@pytest.mark.parametrize("starts", [0, 0.3, 1])
def test_a_packed_lstm_equals_the_stepped_one(starts, others, device, monkeypatch):
    shapes = {"x": (7, 4, 3), "static": (4, 2), "h": (1, 4, 5), "c": (1, 4, 5)}
    inputs = {k: torch.randn(shapes[k], requires_grad=True) for k in ("x", *others.split())}
    batches = [{"by_stream": (torch.rand(4, 7) >= starts).float(), **inputs} for _ in range(2)]
    exposed = 'top: "h2" top: "c2" ' * ("h" in inputs)
    settings = f"recurrent_param {{ num_output: 5 expose_hidden: {'h' in inputs} {FILLED} }}"
    text = layer("Permute", "permute_param { order: 1 order: 0 }", "by_stream", "cont")
    text += layer("LSTM", exposed + settings, f"x cont {others}")
    found = []
    for packs_on in ((), (device,)):
        monkeypatch.setattr(LSTM, "packs_on", packs_on)
        net = net_of(text, "TRAIN", **batches[0]).to(device)
        for batch in batches:  # the second takes over the states of the first
            net.preview(batch)
            assert torch.equal(net.layers[1].previewed, batch["by_stream"].t())
            tops = net.run(net.moved(batch, torch.device(device)), net.outputs)
        loss = sum(top.sin().sum() for top in tops.values())
        found.append((tops, torch.autograd.grad(loss, [*inputs.values(), *net.parameters()])))
    assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bottoms", ["x b", "b x", "b b", "b s", "s b"])
def test_a_sum_overwrites_nothing_that_is_still_needed(bottoms):
    x = torch.randn(2, 3, requires_grad=True)
    text = layer("Scale", "scale_param { filler { value: 2 } }", "x", "b")
    net = net_of(text + layer("Sigmoid", "", "x", "s") + layer("Eltwise", "", bottoms), x=x)
    assert_alike(net.run({"x": x}, ["y"])["y"], net({"x": x})["y"], [x])
    assert_close(net({"x": x})["b"], 2 * x)
