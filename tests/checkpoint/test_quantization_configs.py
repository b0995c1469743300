"""What a `quantization_config` means for each module, and which ones are refused."""

import json

import pytest
from pydantic import TypeAdapter
from pydantic_core import to_json

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.identity import checkpoint_settings
from baton.checkpoint.quantization.formats import Fp8Format
from baton.core.errors import BatonError
from baton.core.settings import Quantization
from tests.support.checkpoints import LLAMA_8B

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(weights=INT4, inputs=None, others=(), **keys):
    groups = [{"targets": ["Linear"], "weights": weights, "input_activations": inputs}]
    groups += [{"targets": [target], "weights": each} for target, each in others]
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": dict(enumerate(groups))} | keys


def modelopt(algorithm, **keys):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **keys}


@pytest.fixture
def read(tmp_path):
    def read(quantization_config, quantization=Quantization.NONE):
        config = LLAMA_8B | {"quantization_config": quantization_config}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return ModelConfig.read(tmp_path, quantization=quantization)

    return read


def describe(stored):
    if stored is None or isinstance(stored, Fp8Format):
        return "FP8" if stored else "-"
    order = " ordered" if stored.has_activation_order else ""
    return f"{stored.number_type}/{stored.group_size}{order}"


MODULES = "0.self_attn.q_proj", "1.self_attn.o_proj", "1.mlp.experts.3.up_proj"
Q_PROJ = f"model.layers.{MODULES[0]}"
MIXED_LAYERS = {
    Q_PROJ: {"quant_algo": "FP8"},
    "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
}


@pytest.mark.parametrize(
    ("config", "formats"),
    [
        (AWQ | {"modules_to_not_convert": ["o_pro"]}, "INT4/128, -, INT4/128"),
        (GPTQ | {"desc_act": True, "group_size": -1}, "INT4/None, INT4/None, INT4/None"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "INT4/128, INT4/128, INT4/128"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}, "-, INT4/128, -"),
        (  # the first rule that matches, in the file's order
            GPTQ | {"dynamic": {"z|.*o_proj": {"bits": 8, "desc_act": True}, r"-:.*\.1\.": {}}},
            "INT4/128, INT8/128 ordered, -",
        ),
        (
            compressed(
                others=[("re:.*attn", INT8), (Q_PROJ, FP8)], format="mixed-precision", ignore=["x"]
            ),
            "FP8, INT8/None, INT4/128",
        ),
        (compressed(INT4 | {"actorder": "weight"}, ignore=[Q_PROJ]), "-, INT4/128, INT4/128"),
        (compressed(INT4 | {"actorder": True}, ignore=["re:.*attn"]), "-, -, INT4/128 ordered"),
        ({"quant_method": "mxfp4"}, "-, -, MXFP4/32"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.1"]}, "-, -, -"),
        ({"quant_algo": "NVFP4", "ignore": ["*.1.self_attn*"]}, "NVFP4/16, -, NVFP4/16"),
        (modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS), "FP8, -, NVFP4/16"),
        (modelopt("NVFP4", quant_method="modelopt_fp4"), "NVFP4/16, NVFP4/16, NVFP4/16"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": [Q_PROJ]}}, "-, FP8, FP8"),
    ],
)
def test_each_module_has_the_format_that_is_declared(read, config, formats):
    sent = to_json(read(config))  # as a launcher gives it to its nodes
    scheme = TypeAdapter(ModelConfig).validate_json(sent).quant_scheme
    found = (scheme.format_of([f"model.layers.{module}"]) for module in MODULES)
    assert ", ".join(map(describe, found)) == formats


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *(({"quant_method": name}, f"'{name}'") for name in ("bitsandbytes", "gguf", "quark")),
        ({"bits": 4, "group_size": 64}, "quant_method"),  # MLX
        (AWQ | {"version": "marlin"}, "version.*'marlin'"),
        (AWQ | {"format": "gemv_fast"}, "format.*'gemv_fast'"),
        (AWQ | {"backend": "llm-awq"}, "backend.*'llm-awq'"),
        (AWQ | {"dynamic": {".*": {"bits": 8}}}, "dynamic.*4 bits"),
        *((GPTQ | {"bits": bits}, f"bits.*found {bits}") for bits in (2, 3)),
        (GPTQ | {"group_size": 24}, "group_size.*multiple of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format.*'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "bitblas"}, "format.*'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype.*'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation: .*not supported.*'hadamard'"),
        (GPTQ | {"dynamic": {".*down_proj": {"bits": 3}}}, "down_proj.bits.*found 3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "dynamic.*regular expression"),
        (compressed(INT8, INT8, format="int-quantized"), "W8A8, with integer weights"),
        (compressed(INT4, FP8), "W4A8, with integer weights and float"),
        (compressed(INT4 | {"num_bits": 3}), "num_bits.*found 3"),
        (compressed(INT4 | {"group_size": None}), "group_size"),
        (compressed(NVFP4 | {"group_size": 64}), "groups of 16"),
        (compressed(format="marlin-24"), "format.*'marlin-24'"),
        (compressed(format="naive-quantized"), "in the format 'naive-quantized'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {}}), "transform_config: .*not supported"),
        *((modelopt(name), f"quant_algo.*'{name}'") for name in ("NVFP4_AWQ", "W4A16_AWQ")),
        (modelopt("NVFP4", group_size=32), "group_size is 32"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "'MXFP8'"),
    ],
)
def test_a_scheme_that_is_not_supported_is_refused_by_name(read, config, words):
    with pytest.raises(BatonError, match=words):
        read(config)


def test_packed_weights_are_not_quantized_to_fp8(read):
    with pytest.raises(BatonError, match=r"--quantization fp8 .* already in int4"):
        read(AWQ, Quantization.FP8)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (None, ""),
        (AWQ, "awq awq_marlin auto_awq moe_wna16"),
        (GPTQ, "gptq gptq_marlin auto_gptq moe_wna16"),
        (compressed(), "compressed-tensors"),
        ({"quant_method": "fp8"}, ""),
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        (modelopt("NVFP4"), "modelopt modelopt_fp4 modelopt_mixed"),
        ({"quant_method": "mxfp4"}, "mxfp4 gpt_oss_mxfp4"),
    ],
)
def test_a_flag_that_names_a_format_changes_nothing_and_must_match(read, config, flags):
    for flag in {*Quantization} - {Quantization.NONE, Quantization.FP8}:
        if flag in flags.split():
            assert read(config, flag) == read(config)
        else:
            with pytest.raises(BatonError, match=f"--quantization {flag} was given, but"):
                read(config, flag)


def test_the_fingerprint_follows_the_config_and_stays_short(read):
    layers = {f"model.layers.{index}": {"quant_algo": "NVFP4"} for index in range(5000)}
    configs = [GPTQ, GPTQ | {"checkpoint_format": "gptq_v2"}]
    configs += [
        modelopt("MIXED_PRECISION", quantized_layers=layers | x) for x in ({}, MIXED_LAYERS)
    ]
    settings = {checkpoint_settings(read(config)) for config in configs}
    assert len(settings) == len(configs)
    assert max(map(len, settings)) < 2000
