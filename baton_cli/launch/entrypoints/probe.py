"""Finds out, before any weight is fetched, which device there is and whether the model suits it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import psutil
import torch

from baton.core.errors import BatonError
from baton.core.settings import Device, DType, KVCacheDType
from baton.core.speculation import uses_mtp
from baton.distributed.cuda_driver import pairs_without_peer_access
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.kv_layout import FP8_CAPABILITY
from baton.models.loader import build_on_meta, weight_size_bytes
from baton.worker.memory_profile import kv_layout_of
from baton_cli.launch.child_process import ParentPipe, run_child
from baton_cli.launch.specs import DeviceInfo, DeviceMemory, ProbeSpec
from transfer import transports
from transfer.transport import TransportConfig


def probe_devices(spec: ProbeSpec) -> DeviceInfo:
    max_len = spec.engine.max_model_len or spec.config.max_positions
    with_mtp = uses_mtp(spec.engine.speculative_config)
    model = build_on_meta(spec.config, max_len, device=torch.device("cpu"), with_mtp=with_mtp)
    device = choose_device(spec.engine.device)
    dtype = spec.engine.dtype
    if dtype is DType.AUTO:
        half = DType.FLOAT16 if spec.config.dtype == DType.FLOAT16 else DType.BFLOAT16
        dtype = half if device is Device.CUDA else _fastest_on_cpu()
    has_fp8 = device is Device.CPU or torch.cuda.get_device_capability() >= FP8_CAPABILITY
    if spec.engine.kv_cache_dtype is KVCacheDType.FP8 and not has_fp8:
        raise BatonError(
            f"--kv-cache-dtype fp8 needs an Ada, Hopper or later GPU, and this is "
            f"{torch.cuda.get_device_name()}; leave the flag out"
        )
    if spec.config.quant_scheme and not has_fp8:
        raise BatonError(
            f"FP8 weights need an Ada, Hopper or later GPU, and this is "
            f"{torch.cuda.get_device_name()}; serve unquantized weights"
        )
    site = TransportConfig(device, token="", rdma_devices=spec.transfer.rdma_devices)
    return DeviceInfo(
        device=device,
        device_name=torch.cuda.get_device_name() if device is Device.CUDA else "the CPU",
        dtype=dtype,
        transports=tuple(transports.candidates(spec.transfer.cache_transfer_protocol, site)),
        weights_bytes=weight_size_bytes(model, getattr(torch, dtype)),
        shard_bytes={size: _shard_bytes(spec, size, max_len, dtype) for size in spec.sizes},
        memories=_gpu_memories() if device is Device.CUDA else (_host_memory(),),
        block_bytes=kv_layout_of(model.kv_spec, replace(spec.engine, dtype=dtype)).block_bytes,
        has_fp8=has_fp8,
        without_peer_access=tuple(pairs_without_peer_access()) if device is Device.CUDA else (),
    )


def _shard_bytes(spec: ProbeSpec, size: int, max_len: int, dtype: DType) -> int:
    """Rank 0 has the most of whatever is divided unevenly."""
    group = TensorParallelGroup(replace(spec.engine, tensor_parallel_size=size).shard(0))
    with_mtp = uses_mtp(spec.engine.speculative_config)
    model = build_on_meta(spec.config, max_len, torch.device("cpu"), group, with_mtp)
    return weight_size_bytes(model, getattr(torch, dtype))


def choose_device(wanted: Device) -> Device:
    if wanted is Device.CPU or (wanted is Device.AUTO and not torch.cuda.is_available()):
        return Device.CPU
    if not torch.cuda.is_available():
        raise BatonError(f"--device cuda was asked for, but torch {torch.__version__} sees no GPU")
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # compiles a C stub
    except Exception as error:
        raise BatonError(
            f"the GPU needs Triton, and that a C compiler and Python's headers ({error}); "
            "install them, or pass --device cpu"
        ) from error
    if torch.cuda.get_device_capability() < (8, 0):
        raise BatonError(f"{torch.cuda.get_device_name()} is older than Ampere; pass --device cpu")
    return Device.CUDA


def _fastest_on_cpu() -> DType:
    """bfloat16 halves what a step reads, but without its own instructions a prompt crawls."""
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return DType.BFLOAT16 if features.get("avx512_bf16") else DType.FLOAT32


def _gpu_memories() -> tuple[DeviceMemory, ...]:
    cards = (torch.cuda.mem_get_info(card) for card in range(torch.cuda.device_count()))
    return tuple(DeviceMemory(total, free) for free, total in cards)


def _host_memory() -> DeviceMemory:
    memory = psutil.virtual_memory()
    free_bytes = memory.available
    with suppress(OSError, ValueError):  # not in a container, or in one without a limit
        free_bytes = min(free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return DeviceMemory(memory.total, free_bytes)


def main(parent: ParentPipe) -> None:
    spec = parent.receive(ProbeSpec)
    parent.exit_with_parent()
    parent.send(probe_devices(spec))


if __name__ == "__main__":
    run_child(main)
