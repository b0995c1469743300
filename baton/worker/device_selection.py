"""Resolves `--device auto` and `--dtype auto`, and checks what the device supports."""

from collections.abc import Mapping
from importlib import import_module

import torch

from baton import _native
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import Device, DType, EngineSettings, KVCacheDType
from baton.kernels.kv_layout import FP8_CAPABILITY
from baton.models.base import CausalLM
from baton.models.loader import build_on_meta


def choose_device(wanted: Device) -> Device:
    """Returns the device to compute on. Raises if that is a GPU that Baton cannot use."""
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


def choose_dtype(wanted: DType, device: Device, config: ModelConfig) -> DType:
    """Returns the dtype to compute in. `auto` takes 16 bits wherever that is faster than 32."""
    if wanted is not DType.AUTO:
        return wanted
    if device is Device.CUDA:
        keeps_float16 = config.dtype == DType.FLOAT16 and not _model_of(config).overflows_float16
        return DType.FLOAT16 if keeps_float16 else DType.BFLOAT16
    if _native.instruction_set() == "avx2":
        # csrc/ widens bfloat16 in registers, so a checkpoint in it can stay half the size. Latent
        # attention multiplies with torch, which is very slow in bfloat16 on these processors.
        keeps_bfloat16 = config.dtype == DType.BFLOAT16 and not _model_of(config).kv_spec.is_latent
        return DType.BFLOAT16 if keeps_bfloat16 else DType.FLOAT32
    # bfloat16 halves what a step reads, but torch's prefill is slow without its own instructions.
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return DType.BFLOAT16 if features.get("avx512_bf16") else DType.FLOAT32


def check_fp8(device: Device, engine: EngineSettings, config: ModelConfig) -> bool:
    """Returns whether the device supports FP8. Raises if it does not, and FP8 was asked for."""
    has_fp8 = device is Device.CPU or torch.cuda.get_device_capability() >= FP8_CAPABILITY
    if engine.kv_cache_dtype is KVCacheDType.FP8 and not has_fp8:
        raise BatonError(
            f"--kv-cache-dtype fp8 needs an Ada, Hopper or later GPU, and this is "
            f"{torch.cuda.get_device_name()}; leave the flag out"
        )
    if config.quant_scheme and config.quant_scheme.has_fp8 and not has_fp8:
        raise BatonError(
            f"FP8 weights need an Ada, Hopper or later GPU, and this is "
            f"{torch.cuda.get_device_name()}; serve unquantized weights"
        )
    return has_fp8


def _model_of(config: ModelConfig) -> CausalLM:
    return build_on_meta(config, 1, torch.device("cpu"))
