"""What differs between makers of GPUs. Only NVIDIA's row has met real cards."""

from msgspec import Struct


class Vendor(Struct, frozen=True, kw_only=True):
    runtime: str
    variable: str  # names the GPUs that a process may use
    listing: tuple[str, ...]  # a command that prints a line for each card
    card: str  # matches that line: `index`, and perhaps `uuid`, and `mib` or `bytes` in use
    container_flags: tuple[str, ...]
    # These choose again, by position, among the GPUs that `variable` leaves.
    narrowing: tuple[str, ...] = ()
    settings: dict[str, str] = {}  # to count cards as the listing does


NVIDIA = Vendor(
    runtime="CUDA",
    variable="CUDA_VISIBLE_DEVICES",
    listing=("nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"),
    card=r"(?P<index>\d+), *(?P<uuid>[^,]+), *(?P<mib>\d+)?",
    container_flags=("--nv",),
    settings={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
)
AMD = Vendor(
    runtime="ROCm",
    variable="ROCR_VISIBLE_DEVICES",
    listing=("rocm-smi", "--showmeminfo", "vram", "--csv"),
    card=r"card(?P<index>\d+)(,\d+,(?P<bytes>\d+))?",
    container_flags=("--rocm",),
    narrowing=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
INTEL = Vendor(
    runtime="Level Zero",
    variable="ZE_AFFINITY_MASK",
    listing=("xpu-smi", "discovery", "--dump", "1"),
    card=r"(?P<index>\d+)(,|$)",
    container_flags=(),  # /dev/dri is there without one
    settings={"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"},
)
VENDORS = (NVIDIA, AMD, INTEL)
GPU_VARIABLES = tuple(
    dict.fromkeys(name for vendor in VENDORS for name in (vendor.variable, *vendor.narrowing))
)
