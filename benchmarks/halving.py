"""One seeded LeNet search, in full and with --halving: the steps saved, and what they cost.

python benchmarks/halving.py [--runs 27] [--steps 270] [--seed 0]
"""

import argparse
import os
import tempfile

import hpcdl
from hpcdl.runs import metrics

AXES = ["base_lr=log:1e-4:1e-1", "momentum=uniform:0.5:0.95", "weight_decay=log:1e-5:1e-2"]


def search(options: argparse.Namespace, *, halving: bool) -> tuple[int, hpcdl.Leaderboard]:
    request = hpcdl.Request(
        scheduler="local",
        solver="lenet_solver.yaml",
        overrides=[f"max_iter={options.steps}", f"test_interval={options.steps // 9}"],
        engine="torch",
        sweep=AXES,
        samples=options.runs,
        seed=options.seed,
        pack=options.pack,
        metric="accuracy",
        halving=halving,
    )
    runs = hpcdl.wait_all(hpcdl.submit_sweep(request))
    # A snapshot's count includes the steps between a rung and the stop. A run that diverged has
    # none, and counts up to its last record.
    steps = (run.end.iterations or metrics.read(run.run)[-1]["iteration"] for run in runs)
    return sum(steps), hpcdl.best(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=27)
    parser.add_argument("--steps", type=int, default=270)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pack", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HPCDL_RUNS=folder, XDG_STATE_HOME=f"{folder}/state")
        full_steps, full = search(options, halving=False)
        steps, halved = search(options, halving=True)
    winner = halved.runs[0]
    place = 1 + [run.values for run in full.runs].index(winner.values)
    pruned = sum(run.state == "pruned" for run in halved.runs)
    print(f"full     {full_steps} steps; the best three: {[run.metric for run in full.runs[:3]]}")
    print(f"halving  {steps} steps, {steps / full_steps:.1%} of those; {pruned} runs pruned")
    print(f"Its winner has {winner.metric}, and is number {place} in the full search.")


if __name__ == "__main__":
    main()
