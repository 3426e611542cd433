"""Check that real Caffe loads a .caffemodel that hpcdl trained, and gives the same accuracy.

    python benchmarks/caffe_roundtrip.py CAFFE_BIN_FOLDER

One way to get Caffe 1.0 on linux-64, whose package does not pin the OpenCV it needs:

    micromamba create -y -p ./caffe-env -c conda-forge "caffe=1.0=py36h3167481_210"
    micromamba create -y -p ./cv42 -c conda-forge --no-deps "libopencv=4.2.0=py36_2"
    cp -a cv42/lib/libopencv_{core,imgproc,imgcodecs}.so.4.2* caffe-env/lib/
"""

import argparse
import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from hpcdl.base.bundled import bundled
from hpcdl.config.datasets import known_folder

TOLERANCE = 1e-4


def run(*command: object, folder: Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("caffe_bin", type=Path, help="holds caffe and convert_mnist_data")
    parser.add_argument("--iterations", type=int, default=300)
    arguments = parser.parse_args()
    caffe_bin = arguments.caffe_bin.resolve()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for prefix, database in (("train", "train_lmdb"), ("t10k", "test_lmdb")):
            for kind in ("images", "labels"):
                (packed,) = known_folder("fashion-mnist-sample").glob(f"{prefix}-{kind}-*.gz")
                (folder / kind).write_bytes(gzip.decompress(packed.read_bytes()))
            run(caffe_bin / "convert_mnist_data", "images", "labels", database, folder=folder)
        databases = iter(("train_lmdb", "test_lmdb"))
        net = (bundled("models") / "lenet" / "lenet.prototxt").read_text()
        net = re.sub(r'source: "[^"]*"', lambda _: f'source: "{next(databases)}"', net)
        (folder / "net.prototxt").write_text(net)
        (folder / "solver.prototxt").write_text(
            'net: "net.prototxt" base_lr: 0.01 momentum: 0.9 lr_policy: "fixed"\n'
            f'max_iter: {arguments.iterations} snapshot_prefix: "lenet"\n'
        )

        hpcdl = (sys.executable, "-m", "hpcdl")
        run(*hpcdl, "train", "-solver=solver.prototxt", "--run-dir", "run", folder=folder)
        weights = f"lenet_iter_{arguments.iterations}.caffemodel"
        test = ("test", "-model=net.prototxt", f"-weights={weights}", "-iterations=10")
        ours = json.loads(run(*hpcdl, *test, "--json", folder=folder).stdout)
        log = run(caffe_bin / "caffe", *test, folder=folder).stderr

    theirs = {key: float(value) for key, value in re.findall(r"\] (\w+) = ([\d.e+-]+)", log)}
    for key in ("accuracy", "loss"):
        print(f"{key}: hpcdl {ours[key]:.6f}, Caffe {theirs[key]:.6f}")
    if any(abs(ours[key] - theirs[key]) > TOLERANCE for key in ("accuracy", "loss")):
        sys.exit("They differ.")


if __name__ == "__main__":
    main()
