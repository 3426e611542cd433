"""A training step on all cores: the step time of tuned PyTorch over hpcdl's, in fp32 and bf16.

    python benchmarks/against_tuned.py [--nets lenet alexnet] [--precisions fp32] [--rounds 3]

The baseline is tuned_torch.py, in the faster of its eager and compiled modes. hpcdl runs with its
defaults. Compiling needs a C++ compiler, and takes some minutes the first time.
"""

import argparse
import statistics
import sys
from functools import partial

from side_by_side import ALL_NETS, PLAIN_SCRIPT, Figures, alternate, hpcdl_time, run

PRECISIONS = ("fp32", "bf16")
HAS_BF16 = (
    "import torch; from hpcdl.train.acceleration import has_bf16; "
    "print(has_bf16(torch.device('cpu')))"
)


def tuned_time(net: str, *flags: str) -> Figures:
    batch, steps = ALL_NETS[net]
    script = PLAIN_SCRIPT.with_name("tuned_torch.py")
    sizes = ("--batch", batch, "--iterations", steps)
    return run(sys.executable, script, net, *sizes, *flags).report()


def speedup(net: str, precision: str, rounds: int, compiles: bool) -> float:
    eager = partial(tuned_time, net, *(["--bf16"] if precision == "bf16" else []))
    compiled = partial(eager, "--compile")
    ours = partial(hpcdl_time, net, "--set", f"precision={precision}")
    # The compiled mode is slow to start, so it stays in the race only if it comes close.
    first = alternate({"eager": eager, "compiled": compiled}, 1) if compiles else {}
    contenders = {"hpcdl": ours, "eager": eager}
    if first and first["compiled"]["step_ms"] < 1.1 * first["eager"]["step_ms"]:
        contenders["compiled"] = compiled
    step_ms = {k: v["step_ms"] for k, v in (first | alternate(contenders, rounds)).items()}
    times = ", ".join(f"{name} {ms:.1f} ms" for name, ms in step_ms.items())
    print(f"{net}, {precision}: {times}", flush=True)
    our_ms = step_ms.pop("hpcdl")
    return min(step_ms.values()) / our_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nets", nargs="+", choices=ALL_NETS, default=list(ALL_NETS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager-only", action="store_true", help="leave out the compiled mode")
    arguments = parser.parse_args()
    nets, precisions = arguments.nets, arguments.precisions
    if "bf16" in precisions and run(sys.executable, "-c", HAS_BF16).stdout.strip() != "True":
        print("This CPU has no bf16 instructions, so bf16 is left out.")
        precisions.remove("bf16")

    measure = partial(speedup, rounds=arguments.rounds, compiles=not arguments.eager_only)
    rows = {kind: [measure(net, kind) for net in nets] for kind in precisions}
    print("\n|", *(f"| {net}, {ALL_NETS[net][0]}" for net in nets), "| Geometric mean |")
    print("|---" * (len(nets) + 2) + "|")
    for precision, ratios in rows.items():
        cells = (f"| {ratio:.2f}" for ratio in (*ratios, statistics.geometric_mean(ratios)))
        print("|", precision, *cells, "|")


if __name__ == "__main__":
    main()
