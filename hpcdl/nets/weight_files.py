"""Files of weights: .safetensors, and Caffe's .caffemodel and .solverstate.

In memory, weights are a dict whose keys are `<layer>.<blob index>`, or a module's own names.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hpcdl.base.errors import InputError
from hpcdl.base.files import replacing
from hpcdl.config import urls
from hpcdl.config.caffe.net import NetDescription
from hpcdl.config.caffe.schema import MAX_BINARY_BYTES, message_class, read_binary
from hpcdl.config.layouts import HDF5_MAGIC
from hpcdl.nets.blob_proto import store_tensor, to_tensor

Weights = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class SolverState:
    iteration: int
    weights: Path  # the .caffemodel that was saved with it
    history: list[Tensor]  # a tensor for each of `Net.params`; Adam and AdaDelta have two rounds
    current_step: int


def split_key(key: str) -> tuple[str, int]:
    """The layer, and the blob's index in it."""
    layer, _, index = key.rpartition(".")
    return (layer, int(index)) if layer and index.isascii() and index.isdigit() else (key, 0)


def read_weights(location: str | Path) -> Weights:
    """From a path or URL. The contents tell the format."""
    with _local(str(location)) as path:
        start = _start_of(path, "weights file")
        if start.startswith(HDF5_MAGIC):
            return _read_hdf5_weights(path)
        if path.suffix == ".safetensors" or (start[8:9] == b"{" and start[4:8] == bytes(4)):
            try:
                return safetensors.torch.load_file(path)
            except safetensors.SafetensorError:
                raise InputError(
                    f"{location} is cut short, or is not a .safetensors file. Copy it again."
                ) from None
        if path.suffix in (".pt", ".pth", ".pkl", ".ckpt"):
            raise InputError(
                f"{location} is a pickle, which hpcdl never loads. "
                "Save it with safetensors.torch.save_file(model.state_dict(), ...)."
            )
        if path.suffix == ".solverstate":
            raise InputError(f"{location} holds no weights. Give it as --snapshot, to continue.")
        return _read_caffemodel(path)


def write_weights(
    path: Path, weights: Mapping[str, Tensor], net: NetDescription | None = None
) -> None:
    """A .caffemodel if `path` ends so, else safetensors. `net` adds the layers' types to one."""
    with replacing(path) as aside:
        caffe = path.suffix == ".caffemodel"
        aside.write_bytes(_caffemodel(path, weights, net) if caffe else _safetensors(weights))


def read_solver_state(path: Path) -> SolverState:
    if _start_of(path, "solver state").startswith(HDF5_MAGIC):
        with _hdf5(path) as file:
            iteration, step = int(file["iter"][()].item()), int(file["current_step"][()].item())
            saved_as = file["learned_net"][()].decode()
            history = [_array(file["history"][str(i)]) for i in range(len(file["history"]))]
    else:
        state = read_binary(path, "SolverState", ".solverstate file")
        iteration, step, saved_as = state.iter, state.current_step, state.learned_net
        history = [to_tensor(blob, path) for blob in state.history]
    if not history or not isinstance(saved_as, str):
        raise InputError(f"{path} holds no solver history. Is it the right file?")
    # The pair is usually moved together, away from the path that Caffe recorded.
    twin = path.with_name(path.name.replace(".solverstate", ".caffemodel"))
    for weights in (path.parent / Path(saved_as).name, twin, Path(saved_as)):
        if weights.is_file() and weights != path:
            return SolverState(
                iteration=iteration, weights=weights, history=history, current_step=step
            )
    raise InputError(f"{path} needs its weights, {saved_as or twin}. Put that file beside it.")


@contextmanager
def _local(location: str) -> Iterator[Path]:
    if not urls.is_url(location):
        yield Path(location)
        return
    if not urls.exists(location):
        raise InputError(f"weights file {location} does not exist. Check the address.")
    with tempfile.TemporaryDirectory(prefix="hpcdl-") as folder:
        copy = Path(folder) / urls.name_of(location)
        urls.remote(location, lambda system, path: system.get_file(path, str(copy)))
        yield copy


def _start_of(path: Path, what: str) -> bytes:
    try:
        return urls.read_start(str(path), 16)
    except FileNotFoundError:
        raise InputError(f"{what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}.") from None


def _read_caffemodel(path: Path) -> Weights:
    net = read_binary(path, "SavedNet", ".caffemodel file")
    old = [layer.layer if layer.HasField("layer") else layer for layer in net.layers]
    weights = {
        f"{layer.name}.{index}": to_tensor(blob, path)
        for layer in (*net.layer, *old)
        for index, blob in enumerate(layer.blobs)
    }
    if not net.layer and not old:
        raise InputError(f"{path} holds no layers. Is it the right file?")
    return weights


@contextmanager
def _hdf5(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError):
        raise InputError(
            f"{path} is cut short, or was not saved by Caffe. Copy it again."
        ) from None


def _array(dataset: Any) -> Tensor:
    return torch.tensor(dataset[()], dtype=torch.float32)


def _read_hdf5_weights(path: Path) -> Weights:
    weights = {}

    def take(name: str, item: Any) -> None:
        if hasattr(item, "shape"):  # a slash in a layer's name makes nested groups
            weights[".".join(name.rsplit("/", 1))] = _array(item)

    with _hdf5(path) as file:
        file["data"].visititems(take)
    return weights


def _safetensors(weights: Mapping[str, Tensor]) -> bytes:
    # Copies, because the format holds neither shared nor channels_last tensors.
    plain = torch.contiguous_format
    return safetensors.torch.save(
        {key: x.detach().to("cpu", copy=True, memory_format=plain) for key, x in weights.items()}
    )


def _caffemodel(path: Path, weights: Mapping[str, Tensor], net: NetDescription | None) -> bytes:
    if 4 * sum(tensor.numel() for tensor in weights.values()) > MAX_BINARY_BYTES:
        raise InputError(f"{path} would pass 2 GiB, the limit for a .caffemodel. Use .safetensors.")
    saved = message_class("SavedNet")(name=net.name if net else None)
    layers = {}
    owners = {split_key(key)[0] for key in weights}
    for spec in net.layers if net else ():
        if spec.name in owners and spec.name not in layers:
            layers[spec.name] = saved.layer.add(
                name=spec.name, type=spec.type, bottom=spec.bottoms, top=spec.tops
            )
    for key in sorted(weights, key=lambda key: split_key(key)[1]):
        name = split_key(key)[0]
        if name not in layers:
            layers[name] = saved.layer.add(name=name)
        store_tensor(layers[name].blobs.add(), weights[key])
    return bytes(saved.SerializeToString())
