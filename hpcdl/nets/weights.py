"""Weights in and out: .safetensors, .caffemodel and .solverstate, matched by layer name."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hpcdl.config.caffe_schema import message_class, read_binary
from hpcdl.config.catalog import locate
from hpcdl.errors import InputError, warn
from hpcdl.nets.blob_proto import store_tensor, to_tensor
from hpcdl.nets.layered import LayeredNet
from hpcdl.nets.net import Net
from hpcdl.runs.files import replacing


@dataclass(frozen=True, kw_only=True)
class Unmatched:
    """Names of layers that have weights on one side only."""

    in_net: list[str]
    in_file: list[str]


@dataclass(frozen=True, kw_only=True)
class SolverState:
    iteration: int
    weights: Path
    history: list[list[Tensor]]  # by slot (Adam: m, then v), then in the order of `net.params`


def read_weights(path: Path) -> dict[str, Tensor]:
    """Blobs by `<layer>.<index>`, or by state_dict key for a user's module."""
    if path.suffix in (".h5", ".pt", ".pth", ".solverstate"):
        raise InputError(f"{path}: weights are read from .safetensors or .caffemodel files only.")
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except FileNotFoundError:
            raise InputError(f"weights file {path} does not exist. Check the path.") from None
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {path}: {error}. Copy it again.") from None
    saved = read_binary(path, "SavedNet", ".caffemodel file")
    layers = [*saved.layer, *(old.layer if old.HasField("layer") else old for old in saved.layers)]
    if not layers:
        raise InputError(f"{path} holds no layers. Is it a .caffemodel file?")
    return {
        f"{layer.name}.{index}": to_tensor(blob, path)
        for layer in layers
        for index, blob in enumerate(layer.blobs)
    }


def write_weights(path: Path, weights: Mapping[str, Tensor], net: Net | None = None) -> None:
    """Atomically, in the format of the suffix. With `net`, a .caffemodel lists its layers too."""
    with replacing(path) as aside:
        if path.suffix == ".caffemodel":
            aside.write_bytes(_caffemodel(weights, net))
            return
        # Copies, since safetensors refuses shared blobs and channels_last.
        plain = torch.contiguous_format
        copies = {key: x.to("cpu", memory_format=plain, copy=True) for key, x in weights.items()}
        aside.touch()
        mode = aside.stat().st_mode
        try:
            save_file(copies, aside)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        aside.chmod(mode)  # safetensors ignores the umask


def load_weights(net: Net, path: Path, *, quiet: bool = False) -> Unmatched:
    """Copy in the layers whose names match, and unless `quiet` warn of the others."""
    unmatched = assign_weights(net, read_weights(path), str(path))
    if unmatched.in_net and not quiet:
        warn(f"{path} has no weights for {', '.join(unmatched.in_net)}: left as they were.")
    if unmatched.in_file and not quiet:
        warn(f"{path} has layers that the net lacks: {', '.join(unmatched.in_file)}.")
    return unmatched


@torch.no_grad()
def assign_weights(net: Net, weights: Mapping[str, Tensor], source: str) -> Unmatched:
    ours, theirs = _by_layer(net.weights()), _by_layer(weights)
    common = [name for name in ours if name in theirs]
    if ours and not common:
        raise InputError(
            f"{source} has none of the net's layers ({', '.join(list(ours)[:4])}...). "
            "Is it for another net?"
        )
    for name in common:  # all before any, so that a refusal changes nothing
        wanted = {key: tuple(blob.shape) for key, blob in ours[name].items()}
        found = {key: tuple(blob.shape) for key, blob in theirs[name].items()}
        if set(wanted) != set(found) or not all(_fits(found[key], wanted[key]) for key in wanted):
            raise InputError(
                f"{source}: layer '{name}' has shapes {list(found.values())}, but the net needs "
                f"{list(wanted.values())}. To learn that layer afresh, rename it in the net."
            )
    for name in common:
        for key, blob in ours[name].items():
            blob.copy_(theirs[name][key].reshape(blob.shape))
    return Unmatched(
        in_net=[name for name in ours if name not in theirs],
        in_file=[name for name in theirs if name not in ours],
    )


def read_solver_state(path: Path, net: Net) -> SolverState:
    """A Caffe run's state. Its weights are named, not loaded."""
    state = read_binary(path, "SolverState", ".solverstate file")
    blobs, count = [to_tensor(blob, path) for blob in state.history], len(net.params)
    shapes = [tuple(param.tensor.shape) for param in net.params] * (len(blobs) // max(count, 1))
    if not (
        blobs
        and len(blobs) == len(shapes)
        and all(_fits(tuple(blob.shape), shape) for blob, shape in zip(blobs, shapes, strict=True))
    ):
        raise InputError(f"{path} does not fit this net's weights. Is it from another net?")
    name = Path(state.learned_net).name or path.with_suffix(".caffemodel").name
    weights = path.with_name(name) if path.with_name(name).exists() else None
    weights = weights or locate(state.learned_net or name, path)
    if weights is None:
        raise InputError(f"{path} needs its weights, {name}. Put that file beside it.")
    blobs = [blob.reshape(shape) for blob, shape in zip(blobs, shapes, strict=True)]
    history = [blobs[start : start + count] for start in range(0, len(blobs), count)]
    return SolverState(iteration=state.iter, weights=weights, history=history)


def _fits(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Old files pad every shape to four axes."""
    return found in (wanted, (1,) * (4 - len(wanted)) + wanted) or (found, wanted) == ((1,), ())


def _by_layer(weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, blob in weights.items():
        layer, _, last = key.rpartition(".")
        layers[layer or key][last] = blob
    return dict(layers)


def _caffemodel(weights: Mapping[str, Tensor], net: Net | None) -> bytes:
    saved = message_class("SavedNet")(name=net.name if net else "")
    specs = {layer.name: layer.spec for layer in net.layers} if isinstance(net, LayeredNet) else {}
    for name, blobs in _by_layer(weights).items():
        if set(blobs) != {str(index) for index in range(len(blobs))}:
            raise InputError(
                f"the weights of '{name}' are not a Caffe layer's, so they cannot go in a "
                ".caffemodel. Use .safetensors."
            )
        layer = saved.layer.add(name=name)
        if spec := specs.get(name):
            layer.type = spec.type
            layer.bottom.extend(spec.bottoms)
            layer.top.extend(spec.tops)
        for index in range(len(blobs)):
            store_tensor(layer.blobs.add(), blobs[str(index)])
    return bytes(saved.SerializeToString())
