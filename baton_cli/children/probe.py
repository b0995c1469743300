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
from baton.core.speculation import wants_predictor
from baton.engine.sizing import layout_of
from baton.kernels.cache import FP8_CAPABILITY
from baton.models.group import Group
from baton.models.loader import outline, size_bytes
from baton.sharing.cuda_driver import pairs_without_peer_access
from baton_cli.children.pipes import Parent, run_child
from baton_cli.children.specs import Memory, ProbeSpec, Survey
from transfer import transports
from transfer.transport import Site


def survey(spec: ProbeSpec) -> Survey:
    max_len = spec.engine.max_model_len or spec.config.max_positions
    predicts = wants_predictor(spec.engine.speculative_config)
    model = outline(spec.config, max_len, device=torch.device("cpu"), predicts=predicts)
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
    if spec.config.fp8 and not has_fp8:
        raise BatonError(
            f"FP8 weights need an Ada, Hopper or later GPU, and this is "
            f"{torch.cuda.get_device_name()}; serve unquantized weights"
        )
    site = Site(device, token="", rdma_devices=spec.transfer.rdma_devices)
    return Survey(
        device=device,
        device_name=torch.cuda.get_device_name() if device is Device.CUDA else "the CPU",
        dtype=dtype,
        transports=tuple(transports.candidates(spec.transfer.cache_transfer_protocol, site)),
        weights_bytes=size_bytes(model, getattr(torch, dtype)),
        shard_bytes={size: _shard_bytes(spec, size, max_len, dtype) for size in spec.sizes},
        memories=_gpu_memories() if device is Device.CUDA else (_host_memory(),),
        block_bytes=layout_of(model.geometry, replace(spec.engine, dtype=dtype)).block_bytes,
        has_fp8=has_fp8,
        without_peer_access=tuple(pairs_without_peer_access()) if device is Device.CUDA else (),
    )


def _shard_bytes(spec: ProbeSpec, size: int, max_len: int, dtype: DType) -> int:
    """Rank 0 has the most of whatever is divided unevenly."""
    group = Group(replace(spec.engine, tensor_parallel_size=size).shard(0))
    predicts = wants_predictor(spec.engine.speculative_config)
    model = outline(spec.config, max_len, torch.device("cpu"), group, predicts)
    return size_bytes(model, getattr(torch, dtype))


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


def _gpu_memories() -> tuple[Memory, ...]:
    cards = (torch.cuda.mem_get_info(card) for card in range(torch.cuda.device_count()))
    return tuple(Memory(total, free) for free, total in cards)


def _host_memory() -> Memory:
    memory = psutil.virtual_memory()
    free_bytes = memory.available
    with suppress(OSError, ValueError):  # not in a container, or in one without a limit
        free_bytes = min(free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Memory(memory.total, free_bytes)


def main(parent: Parent) -> None:
    spec = parent.read(ProbeSpec)
    parent.watch()
    parent.report(survey(spec))


if __name__ == "__main__":
    run_child(main)
