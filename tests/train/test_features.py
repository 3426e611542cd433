import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch

import hpcdl as api
from hpcdl.base.errors import InputError
from tests.data.samples import (  # noqa: F401
    GOLDENS,
    invoke,
    s3,
    scratch,
    source,
    whole,
    write_pngs,
)
from tests.support import hpcdl

CASE = GOLDENS / "train_test_snapshot"
SOLVER = """
net: lenet
data: {{train: {train}, test: {test}}}
batch_size: 16
shuffle: true
base_lr: 0.02
momentum: 0.9
max_iter: {iterations}
random_seed: 1
"""


def json_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.slow
def test_png_files_through_pack_train_test_features_and_classify():
    write_pngs("png/train", 1000)
    images, labels = write_pngs("png/test", 301, "test")
    for phase in ("train", "test"):
        invoke("data", "pack", f"png/{phase}", phase, "--workers", 1)
    Path("solver.yaml").write_text(SOLVER.format(train="train", test="test", iterations=150))
    hpcdl("train", "--solver", "solver.yaml", "--ranks", 2, "--engine", "torch", "--run-dir", "run")
    trained = ("--solver", "solver.yaml", "--weights", "run/model.safetensors")
    accuracy = json.loads(hpcdl("test", *trained, "--json").stdout)["accuracy"]
    assert accuracy > 0.6

    wanted = ("features", *trained, "--blobs", "ip1,ip2")
    invoke(*wanted, "--output", "one.json", "--batch-size", 64)
    # The last round has a short batch for rank 0, and none for the others.
    hpcdl(*wanted, "--output", "three.parquet", "--ranks", 3, "--engine", "torch")
    one, three = json_rows("one.json"), pyarrow.parquet.read_table("three.parquet").to_pylist()
    assert [list(row) for row in one + three] == [["id", "label", "ip1", "ip2"]] * 602
    assert [(r["id"], r["label"]) for r in one] == [(r["id"], r["label"]) for r in three]
    numbers = [int(row["id"][-9:-4]) for row in one]
    assert sorted(numbers) == list(range(301))
    assert [row["label"] for row in one] == [labels[number] for number in numbers]
    net = api.load_net("lenet_deploy", "run/model.safetensors")
    expected = net({"data": torch.from_numpy(images[numbers]) / 256})["ip1"].detach()
    for rows in (one, three):
        assert np.allclose([row["ip1"] for row in rows], expected, atol=1e-4)
    assert np.mean([np.argmax(r["ip2"]) == r["label"] for r in one]) == pytest.approx(accuracy)

    for table in ("one.json", "three.parquet"):
        result = json.loads(invoke("classify", table, "--features", "ip2", "--json").stdout)
        assert result["accuracy"] > 0.55 > 0.2 > result["majority_accuracy"]


@pytest.mark.slow
def test_training_from_parts_on_s3_with_weights_and_features_there(s3):  # noqa: F811
    invoke("data", "split", GOLDENS / "train_lmdb", "s3://data/train", "--parts", 3)
    results, prefix = [], "--set=snapshot_prefix=s3://data/lenet"
    for run, train in {"remote": "s3://data/train", "local": GOLDENS / "train_lmdb"}.items():
        Path("solver.yaml").write_text(SOLVER.format(train=train, test=train, iterations=8))
        done = hpcdl("train", "--solver", "solver.yaml", "--run-dir", run, prefix)
        results.append(Path(run, "model.safetensors").read_bytes())
        saved = b"".join(file.read_bytes() for file in Path(run).rglob("*") if file.is_file())
        assert b"dummy-secret" not in saved + done.stderr.encode()
    assert results[0] == results[1]
    invoke(
        *("features", "--model", "lenet_deploy", "--weights", "s3://data/lenet_iter_8.caffemodel"),
        *("--data", "s3://data/train", "--blobs", "prob", "--output", "s3://data/f.json"),
    )
    rows = [json.loads(line) for line in s3.cat("data/f.json").splitlines()]
    assert [row["label"] for row in rows] == whole(source(GOLDENS / "train_lmdb"))["label"].tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--blobs", "conv11"], "no blob 'conv11'. Did you mean 'conv1'"),
        (["--blobs", "loss"], "not one fixed-size row for each sample"),
        (["--blobs", "conv1", "--format", "csv"], "--format cannot be 'csv'"),
        (["--blobs", "conv1", "--data", "nowhere"], "nowhere does not exist"),
        (["--blobs", "conv1", "--model", "lenet"], "either --solver"),
    ],
)
def test_refusals(flags, message):
    trained = ["--solver", CASE / "solver.prototxt", "--weights", CASE / "final.caffemodel"]
    with pytest.raises(InputError, match=message):
        invoke("features", *trained, "--output", "out.json", *flags)
    assert not list(Path().iterdir())
