"""Divides a model among ranks, by the tensor-parallel plan that transformers has for it."""

import re
from collections.abc import Collection, Mapping

from torch import nn
from transformers import PreTrainedModel

from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.attention import AttentionSpec
from baton.models.transformers_impl.adapters import BlockAdapter, EmbeddingAdapter, LinearAdapter
from baton.models.transformers_impl.refusal import UnsupportedModelError

_COLUMN_STYLES = "colwise", "colwise_gather_output"
_ROW_STYLES = "rowwise", "rowwise_split_input"
_WHOLE_STYLES = None, "replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"


def shard_model(
    model: PreTrainedModel,
    group: TensorParallelGroup,
    attention_blocks: Mapping[nn.Module, AttentionSpec],
    whole: Collection[nn.Module],
) -> None:
    """Keeps one rank's part. A block stays whole if its plan has anything that Baton's has not.

    So does one with a linear layer in `whole`, whose weight the model's code reads itself.
    """
    if not model.config.get_text_config().base_model_tp_plan:
        raise UnsupportedModelError(
            "transformers has no tensor-parallel plan for it; leave out --tensor-parallel-size"
        )
    plan = model._tp_plan or {}
    for path, block in model.named_modules():
        if isinstance(block, EmbeddingAdapter):
            block.shard_weights(group)
        elif isinstance(block, BlockAdapter):
            block.shard(group)
        else:
            pattern = re.sub(r"\.\d+(?=\.|$)", ".*", path)
            parts = {**block._modules, **block._parameters}
            styles = {name: plan.get(f"{pattern}.{name}") for name in parts}
            divided = {name: style for name, style in styles.items() if style not in _WHOLE_STYLES}
            linears = {
                name: part
                for name, style in divided.items()
                if isinstance(part := parts[name], LinearAdapter)
                and style in (*_COLUMN_STYLES, *_ROW_STYLES)
                and part not in whole
            }
            has_weights_by_head = block in attention_blocks and any(
                weight.ndim > 1
                for inner in block.modules()
                if not isinstance(inner, LinearAdapter)
                for weight in inner.parameters(recurse=False)
            )
            if linears.keys() == divided.keys() and not has_weights_by_head:
                for name, linear in linears.items():
                    _shard_linear(linear, name, divided[name], group, attention_blocks.get(block))


def _shard_linear(
    linear: LinearAdapter,
    name: str,
    style: str | None,
    group: TensorParallelGroup,
    spec: AttentionSpec | None,
) -> None:
    shard = group.shard
    size = linear.out_features if style in _COLUMN_STYLES else linear.in_features
    local = shard.local_range(size)
    if spec and style in ("colwise", "rowwise"):  # a rank has the heads whose KV is in its pool
        count, heads = spec.heads, shard.heads(spec.heads, spec.kv_heads)
        if name in ("k_proj", "v_proj"):
            count, heads = spec.kv_heads, shard.kv_heads(spec.kv_heads)
        local = range(heads.start * size // count, heads.stop * size // count)
    if style in _ROW_STYLES:
        linear.shard_rows(group, local, splits_input=style != "rowwise")
    elif style == "colwise" or size % shard.size == 0:  # `all_gather` needs equal parts
        linear.shard_columns(group, local, gathers_output=style != "colwise")
