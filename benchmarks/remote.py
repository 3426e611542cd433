"""A remote `status` against a bare `ssh HOST hpcdl status`, over one open connection.

As root, from the top of a clone: `python -m benchmarks.remote`. It starts an sshd on loopback, so
no network delay hides the laptop's share.
"""

import statistics
import subprocess
import time

from tests.clusters.laptop import BIN, Laptop, laptop_and_login_node

ROUNDS = 41
PROFILE_SECONDS = 0.5  # as one that loads a few modules


def seconds(words: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure(laptop: Laptop) -> dict[str, float]:
    plain = {"PYTHONPATH": ""}
    shared = [
        "-ToRemoteCommand=none",
        "-oControlMaster=auto",
        "-oControlPersist=5m",
        "-S~/.ssh/bare",
    ]
    laptop.write({"named/hpcdl.yaml": "remote: cluster\n"})
    cases = {
        "ssh HOST hpcdl status": laptop.words("ssh", *shared, "cluster", f"{BIN}/hpcdl", "status"),
        "hpcdl --remote HOST status": laptop.words(
            "hpcdl", "--remote", "cluster", "status", env=plain
        ),
        "hpcdl status, by hpcdl.yaml": laptop.words("hpcdl", "status", env=plain, cwd="named"),
    }
    rounds = [{name: seconds(words) for name, words in cases.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in cases}


def main() -> None:
    with laptop_and_login_node() as laptop:
        laptop.add_to_profile(f"sleep {PROFILE_SECONDS}")
        for runs in (1, 10):
            while len(laptop.json("status")) < runs:
                laptop.hpcdl("submit", "--engine", "torch", "--wait", "--", "true")
            medians = measure(laptop)
            for name, taken in medians.items():
                ratio = taken / medians["ssh HOST hpcdl status"]
                print(f"{runs:3} runs  {name:30}{1000 * taken:6.0f} ms  {ratio:5.2f}")


if __name__ == "__main__":
    main()
