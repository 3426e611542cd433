"""hpcdl's own CPU kernels, against PyTorch's."""

import itertools
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from hpcdl.config.training import model_source
from hpcdl.nets import fourier, shortcuts, winograd
from hpcdl.nets.build import build_net
from hpcdl.nets.layers.lrn import LRN
from hpcdl.nets.products import OneDnnLinear
from hpcdl.nets.shortcuts import Convolve

LAYOUTS = [torch.channels_last, torch.contiguous_format]


def assert_alike(ours, theirs, inputs):
    inputs = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    grad = torch.randn_like(theirs)
    found, wanted = ((top, *torch.autograd.grad(top, inputs, grad)) for top in (ours, theirs))
    for a, b in zip(found, wanted, strict=True):
        assert_close(a, b, rtol=0, atol=3e-5 * b.detach().abs().max().item())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("kernel", "rows"), [(3, 4), (3, 5), (5, 3), (5, 4)])
def test_winograd_gives_the_direct_gradients(kernel, rows, layout, monkeypatch):
    monkeypatch.setattr(winograd, "_SLICE_ELEMENTS", 4000)  # uneven slices
    torch.manual_seed(0)
    sizes = itertools.product((1, 2), (5, 8, 13), (0, 1, kernel - 1), (1, 3))
    for case, (groups, height, pad, width) in enumerate(sizes):
        x = torch.randn(5 if case % 5 else 1, 16, height, 6).to(memory_format=layout)
        weight = torch.randn(24, 16 // groups, kernel, width).to(memory_format=layout)
        bias = torch.randn(24, requires_grad=True) if case % 3 else None
        inputs = x.requires_grad_(case % 7 > 0), weight.requires_grad_(), bias
        ours = Convolve.apply(*inputs, (pad, width // 2), partial(winograd.gradients, rows))
        assert_alike(ours, torch.conv2d(*inputs, 1, (pad, width // 2), 1, groups), inputs)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("kernel", [(5, 5), (3, 4), (1, 7), (6, 1)], ids=str)
def test_fourier_gives_the_direct_gradients(kernel, layout, monkeypatch):
    monkeypatch.setattr(fourier, "_SLICE_ELEMENTS", 4000)  # uneven slices
    torch.manual_seed(0)
    sizes = itertools.product((6, 9, 32), (7, 12), {0, kernel[0] - 1}, range(kernel[1]))
    for case, (height, width, *padding) in enumerate(sizes):
        x = torch.randn(5 if case % 5 else 1, 3, height, width).to(memory_format=layout)
        weight = torch.randn(7, 3, *kernel).to(memory_format=layout)
        bias = torch.randn(7, requires_grad=True) if case % 3 else None
        inputs = x.requires_grad_(case % 7 > 0), weight.requires_grad_(), bias
        ours = Convolve.apply(*inputs, tuple(padding), fourier.gradients)
        assert_alike(ours, torch.conv2d(*inputs, 1, padding), inputs)


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(40, 33), (40, 1), (1, 33)])
@pytest.mark.parametrize("transposed", [False, True])
def test_onednn_linear_equals_torchs(rows, inputs, outputs, transposed):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs, requires_grad=True)
    stored = torch.randn((inputs, outputs) if transposed else (outputs, inputs), requires_grad=True)
    weight = stored.t() if transposed else stored
    for bias in (None, torch.randn(outputs, requires_grad=True)):
        ours, theirs = OneDnnLinear.apply(x, weight, bias), functional.linear(x, weight, bias)
        assert_alike(ours, theirs, (x, stored, bias))


@pytest.mark.parametrize(("model", "batch"), [("lenet", 64), ("cifar10_full", 30), ("alexnet", 7)])
def test_the_bundled_nets_layers_equal_stock_ones(model, batch, monkeypatch):
    monkeypatch.setattr(shortcuts, "has_slow_mkl", lambda: False)  # which would leave some out
    torch.manual_seed(0)
    source = model_source(model, "TRAIN")
    sample = build_net(source, device="meta").input_shapes["data"][1:]
    net = build_net(source, {"data": (batch, *sample), "label": (batch,)})
    shortened = [layer for layer in net.layers if getattr(layer, "shortcut", None)]
    assert "conv2" in [layer.name for layer in shortened]
    for layer in (*shortened, *(layer for layer in net.layers if isinstance(layer, LRN))):
        x = 50 * torch.randn(layer.bottom_shapes[0]).to(memory_format=torch.channels_last)
        ours = layer(x.requires_grad_())
        layer.shortcut = None
        theirs = layer.by_formula(x) if isinstance(layer, LRN) else layer(x)
        assert_alike(ours, theirs, (x, *layer.parameters()))
