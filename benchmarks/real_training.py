"""`train` on stored data against `time`, and a whole LeNet run against real Caffe's.

    python benchmarks/real_training.py steps CAFFE_BIN_FOLDER
    python benchmarks/real_training.py whole CAFFE_BIN_FOLDER BVLC_EXAMPLES_MNIST_FOLDER

Needs all of Fashion-MNIST (`hpcdl data get fashion-mnist`), which Caffe's own tool makes into
LMDBs. AlexNet reads packed 256x256 noise images, with its crop and mirror.
"""

import argparse
import gzip
import json
import re
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from side_by_side import HPCDL, NETS, Figures, alternate, hpcdl_time, run

from hpcdl.config.datasets import known_folder
from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir

EXAMPLE = Path("examples/mnist")  # where BVLC's files look for each other
DATA = {"lenet": EXAMPLE / "mnist_train_lmdb", "alexnet": Path("packed")}


def make_lenet_data(caffe_bin: Path, folder: Path) -> None:
    (folder / EXAMPLE).mkdir(parents=True)
    for prefix, phase in (("train", "train"), ("t10k", "test")):
        for kind in ("images", "labels"):
            (packed,) = known_folder("fashion-mnist").glob(f"{prefix}-{kind}-*.gz")
            (folder / kind).write_bytes(gzip.decompress(packed.read_bytes()))
        database = EXAMPLE / f"mnist_{phase}_lmdb"
        run(caffe_bin / "convert_mnist_data", "images", "labels", database, folder=folder)


def make_alexnet_data(folder: Path) -> None:
    draws = np.random.default_rng(0)
    for number in range(256):
        path = folder / "pictures" / str(number % 8) / f"{number}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draws.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(path)
    run(*HPCDL, "data", "pack", "pictures", "packed", "--resize", 256, folder=folder)


def train_steps(net: str, data: Path, folder: Path) -> Figures:
    """The median over display intervals of the mean step, leaving out the first interval."""
    batch, steps = NETS[net]
    settings = {"data.train": data, "data.test": data, "batch_size": batch, "base_lr": 1e-4}
    settings |= {"max_iter": 4 * steps, "display": steps, "test_interval": 0}
    settings |= {"test_iter": 1, "test_batch_size": 1}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as name:
        solver = f"{net}_solver.yaml"
        run(*HPCDL, "train", "--solver", solver, *flags, "--run-dir", name, folder=folder)
        records = [r for r in metrics.read(RunDir(Path(name))) if r["phase"] == "train"]
    return {"step_ms": statistics.median(record["step_ms"] for record in records[1:])}


def compare_steps(folder: Path, nets: list[str], rounds: int) -> None:
    if "alexnet" in nets:
        make_alexnet_data(folder)
    for net in nets:
        train = partial(train_steps, net, folder / DATA[net], folder)
        medians = alternate({"train": train, "time": partial(hpcdl_time, net)}, rounds)
        real, timed = (medians[name]["step_ms"] for name in ("train", "time"))
        print(f"{net}: train {real:.1f} ms, time {timed:.1f} ms, {real / timed:.2f} times")


def compare_whole_runs(caffe_bin: Path, examples: Path, folder: Path) -> None:
    shutil.copy(examples / "lenet_train_test.prototxt", folder / EXAMPLE)
    solver = EXAMPLE / "lenet_solver.prototxt"
    text = (examples / solver.name).read_text()
    (folder / solver).write_text(text.replace("solver_mode: GPU", "solver_mode: CPU"))
    ours = run(*HPCDL, "train", "--solver", solver, "--run-dir", "run", folder=folder)
    result = json.loads((folder / "run" / "result.json").read_text())
    print(f"hpcdl: {ours.seconds:.1f} s, accuracy {result['test']['accuracy']:.4f}", flush=True)
    caffe = run(caffe_bin / "caffe", "train", "-solver", solver, folder=folder)
    accuracy = re.findall(r"accuracy = ([\d.]+)", caffe.stderr)[-1]
    print(f"Caffe: {caffe.seconds:.1f} s, accuracy {accuracy}")
    print(f"hpcdl is {caffe.seconds / ours.seconds:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("steps", "whole"))
    parser.add_argument("caffe_bin", type=Path)
    parser.add_argument("examples", type=Path, nargs="?", help="BVLC Caffe's examples/mnist")
    parser.add_argument("--nets", nargs="+", choices=DATA, default=list(DATA), help="for steps")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.what == "whole" and not arguments.examples:
        parser.error("whole needs the folder of BVLC's lenet_solver.prototxt")
    with tempfile.TemporaryDirectory() as name:
        make_lenet_data(arguments.caffe_bin.resolve(), Path(name))
        if arguments.what == "steps":
            compare_steps(Path(name), arguments.nets, arguments.rounds)
        else:
            compare_whole_runs(arguments.caffe_bin.resolve(), arguments.examples, Path(name))


if __name__ == "__main__":
    main()
