"""What today's training recipes need: smoothing, a module's arguments, and shared BatchNorm."""

from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from torch.nn import functional

import hpcdl
from hpcdl.base.errors import InputError
from hpcdl.config.training import plan_training
from hpcdl.nets.build import build_net
from hpcdl.runs import metrics
from tests.nets.test_layers import layer, net_of
from tests.train.harness import ENGINES, MANY_RUNS, SMALL, difference, launch, new_run, train_here

TEN = {"max_iter": 10, "test_interval": 0, "test_iter": 1, "snapshot": 0, "display": 1}


def unit(name, bottom, stride=1):
    filters = f"num_output: 8 kernel_size: 3 pad: 1 stride: {stride} bias_term: false"
    filters = f'convolution_param {{ {filters} weight_filler {{ type: "msra" }} }}'
    return (
        layer("Convolution", filters, bottom, f"{name}_conv")
        + layer("BatchNorm", "", f"{name}_conv", f"{name}_norm")
        + layer("Scale", "scale_param { bias_term: true }", f"{name}_norm", name)
    )


SMALL_RESNET = (
    'layer { name: "data" type: "Data" top: "data" top: "label" data_param { batch_size: 1 } }\n'
    + unit("a", "data", 2)
    + layer("ReLU", "", "a", "b")
    + unit("c", "b")
    + layer("ReLU", "", "c", "d")
    + unit("e", "d")
    + layer("Eltwise", "", "b e", "f")
    + layer("ReLU", "", "f", "g")
    + layer("InnerProduct", "inner_product_param { num_output: 10 }", "g", "scores")
    + layer("SoftmaxWithLoss", "", "scores label", "loss")
)


@pytest.mark.parametrize("engine", ENGINES)
def test_with_synchronised_batch_norm_1_2_and_4_ranks_agree(engine):
    Path("resnet.prototxt").write_text(SMALL_RESNET)
    shared = TEN | {"sync_batch_norm": True, "batch_size": 14, "test_batch_size": 8}
    shared |= {"transform.std": 255, "base_lr": 0.003}
    cases = {
        "resnet": ({"net": "resnet.prototxt"}, "data"),
        "module": ({"net": "tests.train.modules:normalized"}, "data"),
        "lars": ({"net": "resnet.prototxt", "type": "LARS", "trust_coefficient": 0.5}, "hybrid"),
        "apart": ({"net": "resnet.prototxt", "sync_batch_norm": False}, "data"),
    }
    runs = {
        ranks: [
            new_run(f"{name}{ranks}", shared | keys, parallel=how, global_batch=14, ranks=ranks)
            for name, (keys, how) in cases.items()
        ]
        for ranks in (1, 2, 4)
    }
    assert [train_here(run) for run in runs[1]] == [0] * 4
    for ranks in (2, 4):
        launch([*MANY_RUNS, *(run.path for run in runs[ranks])], ranks, engine, fork=True)
        *together, apart = map(difference, runs[1], runs[ranks])
        assert max(together) < 1e-4 < 1e-2 < apart


def test_smoothing_equals_torchs():
    torch.manual_seed(0)
    inputs = {"x": torch.randn(6, 5, requires_grad=True), "label": torch.tensor([0, 1, 2, 3, 4, 2])}
    net = net_of(layer("SoftmaxWithLoss", "loss_param { ignore_label: 2 }", "x label"), **inputs)
    net.smooth_labels(0.2)
    ours = net.loss(inputs)[0]
    theirs = functional.cross_entropy(*inputs.values(), ignore_index=2, label_smoothing=0.2)
    found, wanted = ((loss, *torch.autograd.grad(loss, inputs["x"])) for loss in (ours, theirs))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("net", [{}, {"net": "tests.train.modules:small"}], ids=str)
def test_only_the_training_loss_is_smoothed(net):
    runs = [
        new_run(str(share), SMALL | TEN | net | {"base_lr": 0, "label_smoothing": share})
        for share in (0, 0.5)
    ]
    assert [train_here(run) for run in runs] == [0, 0]
    plain, smoothed = ([record["loss"] for record in metrics.read(run)] for run in runs)
    assert plain[0] != smoothed[0]
    assert plain[-1] == smoothed[-1]


def test_a_module_gets_its_arguments():
    name, shapes = "tests.train.modules:pooled", {"data": (2, 3, 8, 8)}
    keys = {"net": name, "net_args.width": 7, "data": "synthetic", "transform.crop_size": 8}
    run = new_run("run", TEN | keys)
    assert train_here(run) == 0
    assert load_file(run.model)["0.weight"].shape == (7, 3, 3, 3)
    net = hpcdl.load_net(name, run.model, input_shapes=shapes, net_args={"width": 7})
    assert net.blob_shapes["scores"] == (2, 10)
    with pytest.raises(InputError, match=r"'widht'.*net_args"):
        hpcdl.load_net(name, input_shapes=shapes, net_args={"widht": 7})
    with pytest.raises(InputError, match="net_args are for"):
        plan_training("lenet", overrides=["net_args.width=7"])


@pytest.mark.parametrize(
    ("name", "learnt"), [("resnet50", 25_557_096), ("cifar10_resnet", 272_474)]
)
def test_the_bundled_resnets_have_their_published_size(name, learnt):
    plan = plan_training(name, overrides=["data=synthetic"])
    for source in (plan.train.net, plan_training(name, check_data=False).tests[0].net):
        params = build_net(source, device="meta").params
        assert sum(p.tensor.numel() for p in params if not p.statistic) == learnt
