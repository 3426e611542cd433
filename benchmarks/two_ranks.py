"""Two one-core ranks: weak-scaling efficiency, and throughput against torchrun with plain DDP.

    python benchmarks/two_ranks.py [--engines torch horovod] [--hybrid]

Run it on two cores (`taskset -c 0,1`). The baseline is plain_torch.py.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from side_by_side import NETS, Figures, alternate, hpcdl_time, plain_script, run, time_command

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1")


def plain_ddp(net: str) -> Figures:
    return run(*TORCHRUN, "--nproc-per-node", 2, *plain_script(net), threads=1).report()


def unconnected(net: str) -> Figures:
    """The slower of two separate jobs, one core each: what sharing the machine costs by itself."""

    def on(cpu: int) -> Figures:
        return run("taskset", "-c", cpu, *time_command(net), threads=1).report()

    with ThreadPoolExecutor() as pool:
        reports = pool.map(on, sorted(os.sched_getaffinity(0))[:2])
        return max(reports, key=lambda report: report["step_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engines", nargs="+", default=["torch", "horovod"])
    parser.add_argument("--hybrid", action="store_true", help="add --parallel hybrid")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print("| Net, batch per rank | Program | ms per step | Efficiency | Speed-up over DDP |")
    print("|---|---|---|---|---|")
    for net in arguments.nets:
        timed = partial(hpcdl_time, net, threads=1)
        contenders = {"one rank": timed, "plain DDP": partial(plain_ddp, net)}
        contenders["two separate jobs"] = partial(unconnected, net)
        for engine in arguments.engines:
            two = partial(timed, "--ranks", 2, "--engine", engine)
            contenders[engine] = two
            if arguments.hybrid:
                contenders[f"{engine}, hybrid"] = partial(two, "--parallel", "hybrid")
        step_ms = {k: v["step_ms"] for k, v in alternate(contenders, arguments.rounds).items()}
        for name, ours in step_ms.items():
            ratios = f"{step_ms['one rank'] / ours:.0%} | {step_ms['plain DDP'] / ours:.2f}"
            ratios = "|" if name in ("one rank", "plain DDP") else ratios
            print(f"| {net}, {NETS[net][0]} | {name} | {ours:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
