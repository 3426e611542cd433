"""A training step on all cores: hpcdl against plain PyTorch, eager and compiled, and real Caffe.

    python benchmarks/step_speed.py [--caffe CAFFE_BIN_FOLDER] [--compiled] [--bf16]

The baseline is plain_torch.py. caffe_roundtrip.py says how to get Caffe.
"""

import argparse
import re
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

from side_by_side import HPCDL, NETS, Figures, alternate, hpcdl_time, plain_script, run

from hpcdl.base.bundled import bundled

SAMPLES = {"lenet": (1, 28, 28), "cifar10_full": (3, 32, 32), "alexnet": (3, 227, 227)}


def plain_time(net: str, *flags: str) -> Figures:
    return run(sys.executable, *plain_script(net), *flags).report()


def caffe_time(caffe_bin: Path, net: str) -> Figures:
    """Forward and backward only: `caffe time` makes no update."""
    batch, steps = NETS[net]
    text = (bundled("models") / net / f"{net}.prototxt").read_text()
    layers = [layer for layer in re.split(r"(?m)^(?=layer )", text)[1:] if '"Data"' not in layer]
    dims = " ".join(f"dim: {size}" for size in (batch, *SAMPLES[net]))
    inputs = (
        'layer { name: "data" type: "Input" top: "data" top: "label" '
        f"input_param {{ shape {{ {dims} }} shape {{ dim: {batch} }} }} }}\n"
    )
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        print(inputs, *layers, file=file, flush=True)
        done = run(
            caffe_bin / "caffe", "time", "-model", file.name, "-iterations", max(steps // 2, 2)
        )
    (step_ms,) = re.findall(r"Average Forward-Backward: ([\d.]+)", done.stderr)
    return {"step_ms": float(step_ms), "peak_mb": done.peak_mb}


def print_arithmetic() -> None:
    """The best sgemm rate of MKL and oneDNN in FLOP/s, then each net's FLOP in a step."""
    import torch

    from hpcdl.config.training import model_source
    from hpcdl.nets.build import build_net
    from hpcdl.nets.products import OneDnnLinear

    square = torch.randn(2048, 2048)
    products = (lambda: square @ square, lambda: OneDnnLinear.apply(square, square, None))
    print(2 * 2048**3 / min(min(timeit.repeat(p, number=1, repeat=5)) for p in products))
    for net, (batch, _) in NETS.items():
        shapes = {"data": (batch, *SAMPLES[net]), "label": (batch,)}
        layers = build_net(model_source(net, "TRAIN"), shapes, device="meta").layers
        print(3 * sum(layer.flops for layer in layers) - layers[0].flops)  # no gradient for data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--caffe", type=Path)
    parser.add_argument("--compiled", action="store_true", help="needs a C++ compiler")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    # In a child, since children would count this process's torch in their peak memory.
    probe = "import step_speed; step_speed.print_arithmetic()"
    figures = run(HPCDL[0], "-c", probe, folder=Path(__file__).parent).stdout.split()
    sgemm, *flops = map(float, figures)
    print(f"sgemm: {sgemm / 1e9:.0f} GFLOP/s\n")
    print("| Net, batch size | Program | ms per step | Speed-up | Share of sgemm | Peak MB |")
    print("|---|---|---|---|---|---|")
    for net in arguments.nets:
        contenders = {"plain": partial(plain_time, net), "hpcdl": partial(hpcdl_time, net)}
        if arguments.bf16:
            contenders["hpcdl, bf16"] = partial(hpcdl_time, net, "--set", "precision=bf16")
        if arguments.compiled:
            contenders["plain, compiled"] = partial(plain_time, net, "--compile")
        if arguments.caffe:
            contenders["Caffe, no update"] = partial(caffe_time, arguments.caffe, net)
        medians = alternate(contenders, arguments.rounds)
        for name, found in medians.items():
            ratio = medians["plain"]["step_ms"] / found["step_ms"]
            share = flops[list(NETS).index(net)] / (found["step_ms"] / 1e3) / sgemm
            print(
                f"| {net}, {NETS[net][0]} | {name} | {found['step_ms']:.1f} | {ratio:.2f} "
                f"| {share:.0%} | {found['peak_mb']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
