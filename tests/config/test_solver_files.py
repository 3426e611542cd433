import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.base.errors import InputError
from hpcdl.config.lookup import find_solver
from hpcdl.config.plan import TrainingPlan
from hpcdl.config.solver_files import read_solver, solver_as_yaml
from hpcdl.config.training import plan_training
from tests.support import ROOT, SHARED

GOLDENS = ROOT / "tests/goldens/solver"
YAML = "# café\nnet: lenet\nbase_lr: 1e-3\nmax_iter: 5\ntrain_state:\n  stage: a\ntest_iter: 3\n"
PROTOTXT = (
    '# café\nnet: "lenet"\nbase_lr: 1e-3\nmax_iter: 5\ntrain_state {\n  stage: "a"\n}\ntest_iter: 3'
)


def written(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


@pytest.mark.parametrize(("suffix", "text"), [("yaml", YAML), ("prototxt", PROTOTXT)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("  ", "\t").replace(": ", ":\t"),
        lambda text: text.replace("\n", " \n\n").encode("cp1252"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(suffix, text, save):
    clean = read_solver(written("clean.yaml", YAML)).solver
    assert (clean.base_lr, clean.test_iter, clean.train_state.stage) == (0.001, [3], ["a"])
    assert read_solver(written(f"résumé à.{suffix}", save(text))).solver == clean


@given(
    rate=st.floats(0, 1e6),
    steps=st.lists(st.integers(0, 2**31 - 1), max_size=4).map(sorted),
    prefix=st.text(st.characters(categories=["L", "N", "P", "Zs"]), max_size=12),
)
def test_prototxt_and_its_yaml_twin_are_one_thing(rate, steps, prefix):
    text = f"base_lr: {rate!r} snapshot_prefix: {json.dumps(prefix, ensure_ascii=False)}"
    file = read_solver(written("s.prototxt", text + "".join(f" stepvalue: {n}" for n in steps)))
    solver = file.solver
    assert (solver.base_lr, solver.stepvalue, solver.snapshot_prefix) == (rate, steps, prefix)
    assert read_solver(written("s.yaml", solver_as_yaml(file))).solver == solver


@given(st.sampled_from(["yaml", "prototxt"]), st.integers(0, 80), st.text("{}[]:\"'\\-\n a1<&*!"))
def test_a_damaged_file_is_read_or_refused_by_name(suffix, cut, junk):
    path = written(f"s.{suffix}", (YAML if suffix == "yaml" else PROTOTXT)[:cut] + junk)
    try:
        assert read_solver(path).solver.max_iter >= 0
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.yaml", "net: lenet\nbase_rl: 1", r"s.yaml:2: .*Did you mean 'base_lr'"),
        ("s.prototxt", "\nmomentom: 1", r"s.prototxt:2: .*Did you mean 'momentum'"),
        ("s.prototxt", '\nlr_policy: "stp"', r"s.prototxt:2: .*Did you mean 'step'"),
        ("s.prototxt", "solver_mode: GPV", r"s.prototxt:1: solver_mode cannot be GPV"),
        ("s.prototxt", "gamma: 1\ngamma: 2", r":2: 'gamma' is given twice"),
        ("s.prototxt", "net_param {\n layer {", r":2: the file ends inside a block"),
        ("s.prototxt", "net_param { " * 50_000, r":1: unknown field"),
        ("s.prototxt", "# nothing", "is empty"),
        ("s.prototxt", "#" * (5 << 20), "over 4 MiB"),
        ("s.yaml", "data: " + "[" * 50_000, "nested"),
        ("s.yaml", "lr_policy: step", r":1: .*stepsize"),
        ("s.yaml", "net: lenit", r"s.yaml:1: .*Did you mean 'lenet'"),
        ("s.yaml", "net: lenet_deploy", "no loss layer"),
        ("s.yaml", "net: lenet\nbase_lr: 1\nmax_iter: 1", "mnist_train_lmdb does not exist"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(name, text, message):
    with pytest.raises(InputError, match=message):
        plan_training(str(written(name, text)))


def test_overrides():
    overrides = ["epochs=2", "stepvalue=5,9", "data.train=x", "type=adam"]
    solver = read_solver(find_solver("lenet"), overrides).solver
    assert (solver.epochs, solver.max_iter, solver.stepvalue) == (2, 0, [5, 9])
    assert (solver.data.train, solver.type) == ("x", "Adam")
    with pytest.raises(InputError, match=r"--set max_itr: .*'max_iter'"):
        read_solver(find_solver("lenet"), ["max_itr=1"])


def test_a_plan_is_frozen_and_survives_json():
    plan = plan_training(str(GOLDENS / "train_test_snapshot/solver.prototxt"), ranks=3)
    assert (plan.global_batch, plan.tests[0].test_iter, plan.tests[0].batch_size) == (30, 3, 8)
    assert plan.train.data[0].path == str(GOLDENS / "train_lmdb")
    assert "conv1" in plan.train.net.text
    assert msgspec.convert(json.loads(json.dumps(msgspec.to_builtins(plan))), TrainingPlan) == plan


def test_an_inline_net_keeps_its_line_numbers():
    text = 'base_lr: 1\nnet_param {\n\n  layer { name: "a" type: "Relu" }\n}'
    with pytest.raises(InputError, match=r"s.prototxt:4: .*Did you mean 'ReLU'"):
        plan_training(str(written("s.prototxt", text)))


@pytest.mark.shared
def test_public_solvers_load_and_convert():
    paths = list((SHARED / "caffe/corpus").rglob("*solver*.prototxt"))
    assert len(paths) == 18
    for path in paths:
        file = read_solver(path)
        twin = read_solver(written("s.yaml", solver_as_yaml(file))).solver
        assert msgspec.structs.replace(twin, net_param=file.solver.net_param) == file.solver
        assert (twin.net_param or "").split() == (file.solver.net_param or "").split()
