"""How packing time, and the peak memory of packing and training, grow with the data set.

python benchmarks/data_scaling.py [--images 6000]

It writes that many PNG files of Fashion-MNIST and ten times as many, packs each set with one
worker, and trains LeNet for one shuffled epoch from each database. Times are CPU times.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from hpcdl.data.sources import open_reader
from hpcdl.data.survey import source_of

BATCH_SIZE = 64
# A child's peak memory starts from its parent's, so a small process stands between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def write_images(folder: Path, count: int) -> None:
    reader = open_reader(source_of("fashion-mnist-sample"))
    for number in range(count):
        (image,), (label,) = reader.read(np.array([number % len(reader)]))
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(folder / str(label) / f"{number}.png")


def measure(folder: Path, *arguments: str) -> tuple[float, float]:
    """CPU seconds of the command and its children, and the peak MiB of the largest of them."""
    command = [sys.executable, "-c", METER, sys.executable, "-m", "hpcdl", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak_kib = map(float, done.stdout.split())
    return seconds, peak_kib / 1024


def figures(count: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_images(folder / "png", count)
        packing = measure(folder, "data", "pack", "png", "db", "--workers", "1")
        (folder / "solver.yaml").write_text(
            f"net: lenet\ndata: {{train: db}}\nbatch_size: {BATCH_SIZE}\nshuffle: true\n"
            "base_lr: 0.01\nepochs: 1\n"
        )
        training = measure(folder, "train", "--solver", "solver.yaml")
    return [*packing, training[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=6000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as name:
        write_images(Path(name, "png"), 1)
        start_up, _ = measure(Path(name), "data", "pack", "png", "db")
    small, large = figures(count), figures(10 * count)
    small[0] -= start_up
    large[0] -= start_up
    print(f"| | {count:,} images | {10 * count:,} images | Ratio |\n|---|---|---|---|")
    titles = (
        f"pack, CPU seconds after {start_up:.2f} s of start-up",
        "pack, peak MiB",
        "train, peak MiB",
    )
    for title, few, many in zip(titles, small, large, strict=True):
        print(f"| {title} | {few:.1f} | {many:.1f} | {many / few:.2f} |")


if __name__ == "__main__":
    main()
