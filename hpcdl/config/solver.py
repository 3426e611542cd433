"""The solver: Caffe's keys with Caffe's meanings, from YAML or prototxt."""

import math
from typing import Annotated, Literal

import msgspec

from hpcdl.config.datasets import DataFiles
from hpcdl.config.net import NetState

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
SolverType = Literal["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]


class Solver(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Stored in run.json, so a new key needs a default, and a default never changes."""

    # The nets. A `*_param` key holds a net's prototxt text.
    net: str | None = None
    net_param: str | None = None
    train_net: str | None = None
    train_net_param: str | None = None
    test_net: list[str] = []
    test_net_param: list[str] = []
    train_state: NetState | None = None
    test_state: list[NetState] = []
    weights: list[str] = []

    # The data. What is unset is left to the net's data layers.
    data: str | DataFiles | None = None
    batch_size: Positive | None = None  # per rank
    test_batch_size: Positive | None = None
    shuffle: bool | None = None
    cache: bool = False
    stage_data: bool = False

    # The update
    type: SolverType = "SGD"
    base_lr: Amount = 0.0
    lr_policy: Literal["fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid"] = "fixed"
    gamma: float = 0.0
    power: float = 0.0
    stepsize: Count = 0
    stepvalue: list[Count] = []
    warmup_iter: Count = 0
    warmup_start_lr: Amount = 0.0
    momentum: Fraction = 0.0
    momentum2: Fraction = 0.999
    rms_decay: Fraction = 0.99
    delta: Amount = 1e-8
    weight_decay: Amount = 0.0
    regularization_type: Literal["L1", "L2"] = "L2"
    clip_gradients: float = -1.0  # below 0: off
    iter_size: Positive = 1

    # The run
    max_iter: Count | None = None
    epochs: Annotated[float, msgspec.Meta(gt=0)] | None = None
    test_iter: list[Positive] = []
    test_interval: Count = 0
    test_initialization: bool = True
    test_compute_loss: bool = False
    display: Count = 0
    average_loss: Positive = 1
    snapshot: Count = 0
    snapshot_prefix: str | None = None
    snapshot_after_train: bool = True
    random_seed: int = -1
    solver_mode: Literal["CPU", "GPU"] | None = None
    device_id: Count = 0

    # Read, but without effect: see IDLE_KEYS.
    debug_info: bool = False
    engine: str | None = None
    layer_wise_reduce: bool = True
    local_gw_ratio: Amount = 0.001
    local_lr_auto: bool = False
    snapshot_diff: bool = False
    snapshot_format: Literal["BINARYPROTO", "HDF5"] = "BINARYPROTO"

    def problems(self) -> dict[str, str]:
        """What is wrong between keys, by the key to blame."""
        found = {}
        for key in self.__struct_fields__:
            if isinstance(value := getattr(self, key), float) and not math.isfinite(value):
                found[key] = f"{key} must be a finite number."
        nets = [key for key in NET_KEYS if getattr(self, key) is not None]
        if len(nets) != 1:
            found[nets[-1] if nets else "net"] = f"give exactly one of {', '.join(NET_KEYS)}."
        if (self.max_iter is None) == (self.epochs is None):
            found["epochs"] = "give either max_iter or epochs."
        needs = {"step": ("gamma", "stepsize"), "exp": ("gamma",), "multistep": ("gamma",)}
        for key in needs.get(self.lr_policy, ()):
            if getattr(self, key) <= 0:
                found["lr_policy"] = f"lr_policy '{self.lr_policy}' needs a {key} above 0."
        if self.stepvalue != sorted(self.stepvalue):
            found["stepvalue"] = "list the stepvalue iterations in rising order."
        if self.momentum and self.type in ("AdaGrad", "RMSProp"):
            found["momentum"] = f"{self.type} has no momentum. Remove that key."
        return found


NET_KEYS = ("net", "net_param", "train_net", "train_net_param")
# Setting one of these is a warning, which ends with these words.
IDLE_KEYS = {
    "debug_info": "",
    "engine": " The --engine flag chooses how ranks communicate.",
    "layer_wise_reduce": " Gradients always travel during the backward pass.",
    "local_gw_ratio": "",
    "local_lr_auto": " Without its per-layer scaling (LARS), base_lr may be far too high.",
    "snapshot_diff": "",
    "snapshot_format": " Snapshots are .safetensors, and .caffemodel with snapshot_prefix.",
}
