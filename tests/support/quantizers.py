"""Quantizes checkpoints with the libraries that define each format, and dequantizes them too.

`make test-weights` installs the libraries into the folder that BATON_TEST_QUANTIZERS names. Each
writer takes the folder of an unquantized checkpoint, and returns a `Quantized`.
"""

import importlib
import json
import os
import re
import shutil
import sys
import zlib
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# The linear layers of the language model, without routers and prediction layers' projections.
PROJECTIONS = (
    r"(?!.*(vision|visual|router|eh_proj|mtp_linear)).*\b(layers|blocks|mtp_block)\.\d+\..*"
    r"(_proj(_with_mqa|_[a-z]+)?|\.w[123]|dense\w*|query_key_value|fc[12])$"
)
_STACK = r"(.*)\.(experts\.\w+|\w+_linear\.weight)$"
# These packages import all their models, for other versions of transformers. Their layers do not.
_SKIPPED_INITS = "awq", "awq.modules.linear", "auto_gptq", "gptqmodel", "gptqmodel.models"


class Quantized(NamedTuple):
    folder: Path
    dequantized: Path  # the same weights in float32


def library(name):
    root = os.environ["BATON_TEST_QUANTIZERS"]
    if root not in sys.path:
        sys.path.append(root)
        for package in _SKIPPED_INITS:
            sys.modules[package] = module = ModuleType(package)
            module.__path__, module.DEBUG_ON = [str(Path(root, *package.split(".")))], False
    # GPTQModel adds a "default" RoPE to this table, which would replace ERNIE-4.5-VL's own.
    with patch.dict(ROPE_INIT_FUNCTIONS):
        return importlib.import_module(name)


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def write_copy(source, suffix, tensors, quantization_config=None):
    """Writes the tensors in turn to two files, so that those of one weight lie in both."""
    folder = source.with_name(f"{source.name}-{suffix}")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    places = {name: f"{index % 2}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        own = {name: each.contiguous() for name, each in tensors.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if quantization_config:
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = quantization_config
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def _linears(tensors, modules):
    """Returns a layer for each matrix whose module matches."""
    layers = {}
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if module != name and weight.ndim == 2 and re.match(modules, module):
            layers[module] = layer = nn.Linear(*reversed(weight.shape), bias=False)
            layer.weight = nn.Parameter(weight.float(), requires_grad=False)
    assert layers
    return layers


def _rewrite(source, config, modules, pack):
    """`pack` returns a layer's tensors and dequantized weight, or None to leave it as it is."""
    stored = read_tensors(source)
    meant = dict(stored)
    for module, layer in _linears(stored, modules).items():
        if packed := pack(module, layer):
            tensors, meant[f"{module}.weight"] = packed
            del stored[f"{module}.weight"]
            stored = {f"{module}.{name}": each.data for name, each in tensors.items()} | stored
    folder = write_copy(source, "quantized", stored, config)
    return Quantized(folder, write_copy(source, "dequantized", meant))


def _round_to_nearest(layer, bits, group_size, is_symmetric, g_idx=None):
    """Rounds the layer's weight with AutoGPTQ. Returns scales and zero points [outputs, groups]."""
    inputs = layer.in_features
    if g_idx is None:
        g_idx = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    scales, zeros = [], []
    for group in range(g_idx.max() + 1):
        quantizer = library("auto_gptq.quantization.quantizer").Quantizer()
        quantizer.configure(bits, perchannel=True, sym=is_symmetric)
        quantizer.find_params(columns := layer.weight[:, g_idx == group], weight=True)
        quantizer.scale = quantizer.scale.half().float()  # as files have them
        layer.weight[:, g_idx == group] = quantizer.quantize(columns)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return torch.cat(scales, 1), torch.cat(zeros, 1), g_idx.int()


def write_awq(source, modules=PROJECTIONS, group_size=32, skipped=None):
    """With AutoAWQ."""
    selection = library("awq.utils.module")
    gemm, packing = library("awq.modules.linear.gemm"), library("awq.utils.packing_utils")

    def pack(module, layer):
        if not selection.exclude_layers_to_not_quantize({module: layer}, skipped):
            return None
        scales, zeros, _ = _round_to_nearest(layer, 4, group_size, is_symmetric=False)
        size = layer.in_features if group_size == -1 else group_size
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, size, False, scales.T, zeros.T)
        tensors = packed.qweight, packed.qzeros, packed.scales.float()
        return packed.state_dict(), packing.dequantize_gemm(*tensors, 4, size).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True}
    config |= {"version": "gemm", "modules_to_not_convert": skipped}
    return _rewrite(source, config, modules, pack)


def _activation_order(module, inputs, group_size, own_order):
    """Projections of one input share an order, as in GPTQ, unless they match `own_order`."""
    key = module if re.search(own_order, module) else module.rpartition(".")[0]
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.randperm(inputs, generator=generator) // group_size


def write_auto_gptq(source, modules=PROJECTIONS, bits=4, group_size=32, sym=True, desc_act=False):
    """With AutoGPTQ, which gives every layer a bias."""
    layer_type = library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(module, layer):
        inputs, outputs = layer.in_features, layer.out_features
        order = _activation_order(module, inputs, group_size, "^$") if desc_act else None
        packed = layer_type(bits, group_size, inputs, outputs, bias=True)
        packed.pack(layer, *_round_to_nearest(layer, bits, group_size, sym, order))
        return packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    return _rewrite(source, config | {"desc_act": desc_act}, modules, pack)


def write_gptq_model(source, modules=PROJECTIONS, own_order="^$", **settings):
    """With GPTQModel. Every seventh row has no negative weight, and so a zero point of 0."""
    configs, conversions = map(library, ("gptqmodel.quantization.config", "gptqmodel.utils.model"))
    layer_type = library("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    config = configs.QuantizeConfig(offload_to_disk=False, **{"group_size": 32} | settings)

    def pack(module, layer):
        if (changes := config.dynamic_get(module)) is False:
            return None
        keys = "bits", "group_size", "sym", "desc_act"
        own = SimpleNamespace(**{key: getattr(config, key) for key in keys} | (changes or {}))
        inputs, order = layer.in_features, None
        if own.desc_act:
            order = _activation_order(module, inputs, own.group_size, own_order)
        if not own.sym:
            layer.weight[::7].abs_().div_(4)
        packed = layer_type(
            **vars(own), in_features=inputs, out_features=layer.out_features, register_buffers=True
        )
        rounded = _round_to_nearest(layer, own.bits, own.group_size, own.sym, order)
        packed.pack_original(layer, *rounded)
        # Its kernels have zero points as they are, so its conversion has to give the layer's back.
        if config.format == "gptq":
            conversions.convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), layer.weight.data

    return _rewrite(source, json.loads(json.dumps(config.to_dict())), modules, pack)


def write_compressed_tensors(source, groups, ignore=(), modules=PROJECTIONS):
    """With compressed-tensors. `groups` maps targets to a preset's name, or to a scheme's keys."""
    library("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = [
        quantization.preset_name_to_scheme(scheme, [target])
        if isinstance(scheme, str)
        else quantization.QuantizationScheme(targets=[target], **scheme)
        for target, scheme in groups.items()
    ]
    config_groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    stored, model = read_tensors(source), nn.Module()
    layers = _linears(stored, modules)
    for path, layer in layers.items():
        parent = model
        for name in path.split(".")[:-1]:
            parent = parent._modules.setdefault(name, nn.Module())
        parent.add_module(path.rpartition(".")[2], layer)
    config = quantization.QuantizationConfig(config_groups=config_groups, ignore=[*ignore])
    quantization.apply_quantization_config(model, config, show_progress=False)

    meant = dict(stored)
    for path, layer in layers.items():
        if not (scheme := getattr(layer, "quantization_scheme", None)):
            continue
        weight, global_scale = layer.weight.data, None
        if hasattr(layer, "weight_global_scale"):
            global_scale = generate_gparam(weight.min(), weight.max())
            layer.weight_global_scale.data.copy_(global_scale)
        by_group = weight.unflatten(1, (layer.weight_scale.shape[1], -1))
        scales, zeros = calculate_qparams(*by_group.aminmax(dim=2), scheme.weights, global_scale)
        layer.weight_scale.data.copy_(scales)
        layer.weight_zero_point.data.copy_(zeros)
        meant[f"{path}.weight"] = quantization.fake_quantize(
            weight, scales, zeros, scheme.weights, global_scale=global_scale
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: each for name, each in stored.items() if name[:-7] not in layers}
    folder = write_copy(source, "quantized", stored | model.state_dict())
    compressor.update_config(folder)
    return Quantized(folder, write_copy(source, "dequantized", meant))


def with_actorder(quantized):
    """Shuffles the inputs of a compressed-tensors checkpoint, and notes them in `weight_g_idx`.

    The library no longer writes this, but many published checkpoints have it.
    """
    helpers = library("compressed_tensors.compressors.pack_quantized.helpers")
    stored, meant = map(read_tensors, quantized)
    config = json.loads((quantized.folder / "config.json").read_text())["quantization_config"]
    [weights] = (group["weights"] for group in config["config_groups"].values())
    weights["actorder"], bits = "group", weights["num_bits"]
    for module in (name[:-14] for name in [*stored] if name.endswith(".weight_packed")):
        shape, name = stored[f"{module}.weight_shape"].tolist(), f"{module}.weight_packed"
        order = _activation_order(module, shape[1], 1, "^$")
        codes = helpers.unpack_from_int32(stored[name], bits, shape)
        stored[name] = helpers.pack_to_int32(codes[:, order], bits)
        stored[f"{module}.weight_g_idx"] = (order // weights["group_size"]).int()
        meant[f"{module}.weight"] = meant[f"{module}.weight"][:, order]
    folder = write_copy(quantized.folder, "actorder", stored, config)
    return Quantized(folder, write_copy(quantized.dequantized, "actorder", meant))


def write_modelopt(source, fp8=None, skipped=None, in_config_json=True):
    """With ModelOpt, in NVFP4 with FP8 KV. Modules that match the shell pattern `fp8` get that."""
    from transformers import AutoModelForCausalLM

    mtq, export = map(library, ("modelopt.torch.quantization", "modelopt.torch.export"))
    rules = [*mtq.NVFP4_DEFAULT_CFG["quant_cfg"], *mtq.FP8_KV_CFG["quant_cfg"]]
    if fp8:
        rules += [
            {"quantizer_name": f"{fp8}{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
            for kind in ("weight", "input")
        ]
    if skipped:
        rules.append({"quantizer_name": skipped, "enable": False})
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def calibrate(model):
        model(torch.arange(64)[None])

    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, calibrate)
    folder = source.with_name(f"{source.name}-quantized")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    export.export_hf_checkpoint(model, export_dir=folder)
    if not in_config_json:  # as its earlier versions leave it
        shutil.copy(source / "config.json", folder)

    stored, meant = read_tensors(folder), read_tensors(source)
    tensor_type = library("modelopt.torch.quantization.qtensor").NVFP4QTensor

    def dequantize(name):
        weight, scales, global_scale = (
            stored.get(name + end) for end in ("", "_scale", "_scale_2")
        )
        if global_scale is None:
            return weight if scales is None else weight.float() * scales
        codes = tensor_type((len(weight), 2 * weight.shape[1]), torch.float32, weight)
        return codes.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})

    for name, weight in meant.items():
        if name in stored and weight.ndim < 3:
            meant[name] = dequantize(name)
        elif name not in stored and (stack := re.match(_STACK, name)):
            # ModelOpt has given each expert tensors of its own.
            parts = ["down"] if re.search("down|output", stack[2]) else ["gate", "up"]
            names = [f"{expert}.{part}" for expert in range(len(weight)) for part in parts]
            matrices = [dequantize(f"{stack[1]}.experts.{each}_proj.weight") for each in names]
            meant[name] = torch.cat(matrices).view(weight.shape)
    return Quantized(folder, write_copy(source, "dequantized", meant))


def write_mxfp4(source):
    """Quantizes gpt-oss's experts with ModelOpt, and dequantizes them with transformers."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensor_type = library("modelopt.torch.quantization.qtensor").MXFP4QTensor
    stored = read_tensors(source)
    meant = dict(stored)
    for name in [name for name in stored if re.search(r"experts\.\w+_proj$", name)]:
        weight = stored.pop(name).mT.contiguous()
        codes, scales = tensor_type.quantize(weight, block_size=32)
        blocks = codes._quantized_data.view(*weight.shape[:2], -1, 16)
        scales = scales.view(blocks.shape[:3])
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    folder = write_copy(source, "quantized", stored, config)
    return Quantized(folder, write_copy(source, "dequantized", meant))
