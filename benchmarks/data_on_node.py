"""`--data` against `tar -x`, on 50,000 files of 8 KiB. Exits 1 if it takes over 1.3 times as long.

Its time is from the start of the run until the rank has started, less that of a run with no data.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

FILES, FILE_BYTES, LIMIT = 50_000, 8192, 1.3


def until_rank_starts(folder: Path, *flags: str) -> float:
    command = [sys.executable, "-m", "hpcdl", "run", "--engine", "torch", *flags]
    places = {"HPCDL_SCRATCH": str(folder), "XDG_STATE_HOME": str(folder)}
    started = time.time()
    said = subprocess.check_output(
        [*command, "--", "date", "+%s.%N"],
        cwd=folder,
        env=os.environ | places,
        stderr=subprocess.DEVNULL,
    )
    return float(said.split()[-1]) - started


def with_tar(folder: Path) -> float:
    (out := folder / "out").mkdir()
    started = time.time()
    subprocess.run(["tar", "-xf", folder / "data.tar", "-C", out], check=True)
    seconds = time.time() - started
    shutil.rmtree(out)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as name:
        folder, content = Path(name), os.urandom(FILE_BYTES)
        with tarfile.open(folder / "data.tar", "w") as tar:
            for number in range(FILES):
                member = tarfile.TarInfo(f"{number // 500}/{number}.jpg")
                member.size = FILE_BYTES
                tar.addfile(member, io.BytesIO(content))
        tars, ours = [], []
        for _ in range(parser.parse_args().rounds):
            os.sync()
            tars.append(with_tar(folder))
            os.sync()
            ours.append(
                until_rank_starts(folder, "--data", "x=data.tar") - until_rank_starts(folder)
            )
    tar_seconds, seconds = statistics.median(tars), statistics.median(ours)
    print(f"tar -x {tar_seconds:.2f} s, --data {seconds:.2f} s: {seconds / tar_seconds:.2f} times")
    return int(seconds > LIMIT * tar_seconds)


if __name__ == "__main__":
    sys.exit(main())
