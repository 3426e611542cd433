"""Weights and solvers, from one file format to another."""

from pathlib import Path

from hpcdl.base.errors import InputError
from hpcdl.base.files import write_text
from hpcdl.base.log import warn
from hpcdl.config.solver_files import read_solver, solver_as_yaml


def convert(source: str, target: Path, model: str | None = None) -> None:
    """The target's extension chooses the conversion. Weights are checked against `model`."""
    if target.resolve() == Path(source).resolve():
        raise InputError(f"{target} is the input too. Give the output another name.")
    if not target.parent.is_dir():
        raise InputError(f"the folder {target.parent} does not exist. Make it, or check the path.")
    if target.suffix in (".yaml", ".yml"):
        _convert_solver(Path(source), target)
    elif target.suffix in (".caffemodel", ".safetensors") and not source.endswith(".prototxt"):
        _convert_weights(source, target, model)
    else:
        raise InputError(
            f"cannot convert {source} to {target}. The conversions are .caffemodel to "
            ".safetensors and back, and a solver's .prototxt to .yaml."
        )


def _convert_solver(source: Path, target: Path) -> None:
    file = read_solver(source)
    for text in file.warnings():
        warn(text)
    write_text(target, solver_as_yaml(file))


def _convert_weights(source: str, target: Path, model: str | None) -> None:
    from hpcdl.api.nets import load_net
    from hpcdl.nets.weight_files import read_weights, split_key, write_weights
    from hpcdl.nets.weights import load_weights, save_weights

    if model is None:
        write_weights(target, read_weights(source))
        return
    net = load_net(model)
    unmatched = load_weights(net, source)
    for text in unmatched.warnings():
        warn(text)
    if unmatched.in_net:  # their filled values would pass for trained ones
        absent = set(unmatched.in_net)
        write_weights(
            target, {k: x for k, x in net.weights().items() if split_key(k)[0] not in absent}
        )
    else:
        save_weights(net, target)
