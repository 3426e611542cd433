"""Whole nets: public ones, bundled ones, a user's module, and their weights."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import hpcdl
from hpcdl.base.errors import InputError
from hpcdl.config.solver_files import read_solver
from hpcdl.config.training import model_source
from hpcdl.nets.build import build_net
from hpcdl.nets.weight_files import read_solver_state, read_weights, write_weights
from hpcdl.nets.weights import load_weights, save_weights
from tests.cli.commands import in_process
from tests.support import ROOT, SHARED

CORPUS = SHARED / "caffe/corpus"
ADAM = ROOT / "tests/goldens/solver/adam"


def run(*arguments):
    result = in_process(*arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def inspect(model, *options):
    return json.loads(run("inspect", "--json", "--model", model, *options))


@pytest.mark.shared
def test_public_nets_load_with_caffes_shapes():
    expected = json.loads((CORPUS / "shapes.json").read_text())
    paths = [path for path in CORPUS.rglob("*.prototxt") if "solver" not in path.name]
    assert len(paths) == 30
    for path in paths:
        found = inspect(path, "--stage", "test-on-test")
        if caffe := expected.pop(str(path.relative_to(CORPUS)), None):
            assert (found["params"], found["blobs"]) == (caffe["params"], caffe["blobs"]), path
        else:
            assert inspect(path, "--phase", "train")["params"] > 0
    assert not expected


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lenet", 431_080),
        ("cifar10_quick", 145_578),
        ("cifar10_full", 89_578),
        ("alexnet", 60_965_224),
        ("caffenet", 60_965_224),
    ],
)
def test_bundled_nets_have_the_published_size(name, params):
    found = inspect(name)
    assert found["params"] == inspect(f"{name}_deploy")["params"] == params
    assert {"accuracy", "accuracy_top5", "loss"} <= set(found["blobs"])
    assert read_solver(ROOT / f"models/{name}/{name}_solver.yaml").solver.net == name


def test_inspect_reads_shapes_from_data_or_takes_them():
    assert inspect(ADAM / "net.prototxt", "--phase", "train")["blobs"]["data"][1:] == [1, 28, 28]
    assert "'data' is 100x1x28x28" in hpcdl.load_net("lenet").warnings[0]
    table = run("inspect", "--model", "lenet_deploy", "--shape", "data=1,1,28,28")
    assert table.splitlines()[-1].split() == ["total", "431,080", "4.6"]


def test_convert_both_ways():
    run("convert", ADAM / "final.caffemodel", "w.safetensors")
    run("convert", "w.safetensors", "w.caffemodel", "--model", ADAM / "net.prototxt")
    assert_close(
        read_weights("w.caffemodel"), read_weights(ADAM / "final.caffemodel"), rtol=0, atol=0
    )
    run("convert", ADAM / "solver.prototxt", "s.yaml")
    assert read_solver(Path("s.yaml")).solver == read_solver(ADAM / "solver.prototxt").solver


@pytest.mark.parametrize("name", ["w.caffemodel", "w.safetensors"])
def test_weights_match_by_name_and_a_cut_file_is_refused(name):
    net, path = hpcdl.load_net("lenet_deploy"), Path(name)
    write_weights(path, {k.replace("ip2", "old"): x + 1 for k, x in net.weights().items()})
    unmatched = load_weights(net, path)
    assert (unmatched.in_net, unmatched.in_file) == (["ip2"], ["old"])
    assert net.weights()["ip1.1"].eq(1).all()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        load_weights(net, path)


def test_a_solverstate_lines_up_with_the_params():
    state = read_solver_state(ADAM / "snap_iter_10.solverstate")
    net = hpcdl.load_net(ADAM / "net.prototxt", state.weights, "train")
    assert state.iteration == 10
    assert [x.shape for x in state.history] == [param.tensor.shape for param in net.params] * 2


def test_a_test_net_shares_its_train_nets_weights():
    train = build_net(model_source("lenet", "TRAIN"))
    test = build_net(model_source("lenet"), share=train)
    assert [id(p.tensor) for p in test.params] == [id(p.tensor) for p in train.params]


def test_any_module(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("users_net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))\n"
        "    net.input_shape = (4,)\n"
        "    return net\n"
    )
    net = hpcdl.load_net("users_net:build", phase="train")
    batch = {"data": torch.randn(5, 4), "label": torch.tensor([0.0, 1, 2, 1, 0])}
    net.loss(batch)[0].backward()
    assert all(param.tensor.grad is not None for param in net.params)
    save_weights(net, Path("w.safetensors"))
    again = hpcdl.load_net("users_net:build", "w.safetensors", seed=5)
    assert_close(again.tally(batch), net.eval().tally(batch))
    assert inspect("users_net:build")["params"] == 63
