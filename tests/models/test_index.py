"""What the index of shards shows about weights that have not been downloaded."""

import json

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.weights import INDEX_FILE
from baton.core.errors import BatonError
from baton.models.loader import build_on_meta
from baton.models.weight_names import check_index
from tests.support.variants import TABLE, write_variant

pytestmark = pytest.mark.model


def write_sharded(folder, name, added=(), removed=()):
    write_variant(folder, name, shard_size="60KB")
    index = json.loads((folder / INDEX_FILE).read_text())
    weight_map = index["weight_map"]
    weight_map |= dict.fromkeys(added, next(iter(weight_map.values())))
    for each in removed:
        del weight_map[each]
    (folder / INDEX_FILE).write_text(json.dumps(index))
    return folder


def check(folder, has_weights=False, with_mtp=False):
    if not has_weights:
        for shard in folder.glob("*.safetensors"):
            shard.unlink()
    model = build_on_meta(ModelConfig.read(folder), 16, torch.device("cpu"), with_mtp=with_mtp)
    check_index(model, folder)


@pytest.mark.parametrize("name", TABLE)
def test_transformers_index_passes_until_it_lists_a_tensor_too_many(tmp_path, name):
    check(write_sharded(tmp_path, name))
    with pytest.raises(BatonError, match=r"lists value_head\.weight, which config\.json has no"):
        check(write_sharded(tmp_path, name, added=["value_head.weight"]))


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("gpt-oss", "model.layers.0.mlp.experts.down_proj_scale_inv"),
        ("gpt-oss", "model.layers.0.mlp.experts.gate_up_proj_weight_scale"),
        ("gemma4-moe", "model.layers.0.experts.gate_up_proj_scale"),
        ("granite-moe", "model.layers.0.block_sparse_moe.input_linear.weight_scale"),
    ],
)
def test_stacked_experts_in_fp8_are_known_by_their_scales(tmp_path, name, scales):
    with pytest.raises(BatonError, match=f"lists {scales}, so it stacks all experts in FP8"):
        check(write_sharded(tmp_path, name, added=[scales]))


def test_scales_of_single_experts_and_tensors_that_are_never_read_pass(tmp_path):
    added = [
        "model.layers.1.mlp.experts.0.down_proj.weight_scale_inv",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.3.mlp.experts.down_proj_scale_inv",  # of the MTP layer
    ]
    check(write_sharded(tmp_path, "glm", added=added))


def test_a_missing_weight_is_named(tmp_path):
    with pytest.raises(BatonError, match=r"lacks 1 weights, such as norm\.weight"):
        check(write_sharded(tmp_path, "llama", removed=["model.norm.weight"]))


def test_mtp_is_refused_for_weights_without_the_layer(tmp_path):
    with pytest.raises(BatonError, match=r"has no weights named model\.layers\.3\."):
        check(write_sharded(tmp_path, "glm"), with_mtp=True)


def test_an_index_that_is_out_of_date_does_not_count_beside_the_weights(tmp_path):
    check(write_sharded(tmp_path, "llama", added=["value_head.weight"]), has_weights=True)
