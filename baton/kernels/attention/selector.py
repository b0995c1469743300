"""Lists the attention back ends, and selects one for a device."""

from functools import cache
from pkgutil import resolve_name

import torch

from baton.kernels.attention.backend import AttentionBackend
from baton.kernels.reference import uses_reference

# Each is imported on first use, so that Triton stays optional.
BACKENDS = {
    "torch": "baton.kernels.attention.torch_backend:TorchBackend",
    "cpu": "baton.kernels.attention.cpu_backend:CpuBackend",
    "triton": "baton.kernels.attention.triton_backend:TritonBackend",
}
_BY_DEVICE_TYPE = {"cpu": "cpu", "cuda": "triton"}


@cache
def get_backend(name: str) -> AttentionBackend:
    backend: AttentionBackend = resolve_name(BACKENDS[name])()
    return backend


def select_backend(device: torch.device) -> AttentionBackend:
    """Returns the fastest back end for the device, or torch's under `reference_kernels`."""
    return get_backend("torch" if uses_reference() else _BY_DEVICE_TYPE[device.type])
