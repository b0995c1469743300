"""Baton's layers, in the form that transformers' code calls them.

transformers calls a module, and Baton calls its `forward`. So an adapter is a subclass that
overrides `__call__`, and its weights keep their names.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.attention import GroupedQueryAttention
from baton.layers.context import ForwardContext
from baton.layers.embedding import Embedding
from baton.layers.linear import Linear
from baton.layers.lora import (
    LoraBatch,
    LoraEntries,
    LoraLayer,
    LoraPiece,
    LoraTarget,
    NamedTargets,
    add_lora,
)
from baton.layers.mlp import GateActivation, GatedMLP
from baton.layers.moe import Experts, TopK
from baton.layers.norm import RMSNorm
from baton.layers.weight_loader import NamedLoaders, WeightLoader
from baton.models.transformers_impl.interface import Adapter, current_pass


class LinearAdapter(Adapter, Linear):
    """Replaces an `nn.Linear`. `in_features` and `out_features` are what its caller sees."""

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        self.in_features, self.out_features = in_features, out_features
        super().__init__(in_features, out_features, bias)
        self._group = TensorParallelGroup()

    def shard_columns(
        self, group: TensorParallelGroup, outputs: range, gathers_output: bool
    ) -> None:
        self.shard_outputs(outputs)
        self._group = group
        self.out_features = self.outputs.full_size if gathers_output else len(outputs)

    def shard_rows(self, group: TensorParallelGroup, inputs: range, splits_input: bool) -> None:
        self.shard_inputs(inputs)
        self._group = group
        self.in_features = self.inputs.full_size if splits_input else len(inputs)

    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        inputs = self.inputs
        if self.in_features > inputs.size:
            x = x[:, inputs.local.start : inputs.local.stop]
        y = self.forward(x.contiguous(), context.attn_metadata)
        if inputs.size < inputs.full_size:
            return self._group.all_reduce(y)
        if self.out_features > self.outputs.size:
            return torch.cat(self._group.all_gather(y).unbind(), 1)
        return y


class Conv1DAdapter(LinearAdapter):
    """Replaces GPT-2's `Conv1D`, a linear layer whose weight is stored as [inputs, outputs].

    It is never quantized: an update arrives in stored rows, and a scale needs a whole column.
    """

    def weight_loaders(self, path: str) -> NamedLoaders:
        assert self.bias is not None
        yield f"{path}.weight", WeightLoader.into(self.weight.T, self.inputs, self.outputs)
        yield f"{path}.bias", WeightLoader.into(self.bias, self.outputs)


class EmbeddingAdapter(Adapter, Embedding):
    """Replaces the token embeddings, which some models scale.

    Gemma rounds its scale to the weights' dtype first, and was trained that way.
    """

    def __init__(self, vocab_size: int, hidden_size: int, scale: float, rounds_scale: bool) -> None:
        super().__init__(vocab_size, hidden_size)
        self.in_features, self.out_features = 1, hidden_size
        self._scales = {
            dtype: float(torch.tensor(scale, dtype=dtype, device="cpu")) if rounds_scale else scale
            for dtype in (torch.float32, torch.bfloat16, torch.float16)
        }

    def __call__(self, token_ids: Tensor, *routing: Tensor) -> Any:
        return super().__call__(token_ids[..., None])

    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        embeddings = self.forward(x[:, 0], context.attn_metadata)
        scale = self._scales[embeddings.dtype]
        return embeddings if scale == 1 else embeddings * scale


class HeadStandIn(nn.Module):
    """Takes the LM head's place, and hands its input to the pass. The runner applies the head."""

    def __init__(self, embeddings: Embedding, vocab_size: int) -> None:
        super().__init__()
        self._embeddings, self._vocab_size = (embeddings,), vocab_size  # it is no submodule

    @property
    def weight(self) -> Tensor:
        return self._embeddings[0].weight  # some models read its dtype

    def forward(self, hidden: Tensor) -> Tensor:
        current = current_pass()
        current.hidden = hidden.reshape(-1, hidden.shape[-1])
        return current.logits(self._vocab_size)


class RMSNormAdapter(RMSNorm):
    """Replaces an RMS norm over the last dimension."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.to(self.weight.dtype).contiguous().view(-1, len(self.weight))
        return self.forward(x).view(hidden_states.shape).to(hidden_states.dtype)


class BlockAdapter(Adapter):
    """An adapter that Baton shards in its own way, so that the ranks' outputs add up."""

    group = TensorParallelGroup()

    def shard(self, group: TensorParallelGroup) -> None:
        self.group = group
        cast(GatedMLP | Experts, self).shard_weights(group.shard)


class MLPAdapter(BlockAdapter, GatedMLP):
    """Replaces a gated feed-forward block."""

    def __init__(self, down: Linear, activation: GateActivation) -> None:
        self.in_features = self.out_features = hidden_size = down.outputs.size
        super().__init__(hidden_size, down.inputs.size, down.bias is not None, activation)

    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        return self.group.all_reduce(self.forward(x.contiguous(), context.attn_metadata))


class AttentionAdapter(BlockAdapter, GroupedQueryAttention):
    """Replaces a whole attention block, with its projections, norms and RoPE."""

    def __call__(self, hidden_states: Tensor, *others: object, **options: object) -> Any:
        return super().__call__(hidden_states), None

    def shard(self, group: TensorParallelGroup) -> None:
        self.group = group
        self.shard_weights(group)

    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        return self.group.all_reduce(self.forward(x.contiguous(), context, None))


class ExpertsAdapter(BlockAdapter, Experts):
    """Replaces a layer's experts. The model's own router selects them."""

    def __init__(self, down_shape: torch.Size, activation: GateActivation) -> None:
        self.num_experts, hidden_size, intermediate_size = down_shape
        self.in_features = self.out_features = hidden_size
        super().__init__(self.num_experts, hidden_size, intermediate_size, activation)

    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        ids, weights = routing
        topk = TopK(ids.int().contiguous(), weights.float().contiguous())
        return self.group.all_reduce(
            self.forward(x.contiguous(), topk, None, context.attn_metadata)
        )


class DenseExperts(Adapter):
    """Replaces experts that Baton's kernels cannot compute. Every expert computes every token.

    That takes more FLOPs than transformers' loop, but reads nothing on the host.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._parameters = original._parameters
        self._is_transposed = bool(original.is_transposed)
        self._apply_gate = cast(Callable[[Tensor], Tensor], original._apply_gate)
        self.num_experts, rows, columns = self.get_parameter("down_proj").shape
        self.in_features = self.out_features = columns if self._is_transposed else rows
        self._lora: dict[str, LoraLayer] = {}  # by parameter

    def enable_lora(self, path: str, entries: LoraEntries) -> NamedTargets:
        def split(entry: int, a: Tensor, b: Tensor) -> list[LoraPiece]:
            return [LoraPiece(entry, a, b)]

        for name in "gate_up_proj", "down_proj":
            experts, inputs, outputs = self._matrices(name).shape
            self._lora[name] = layer = entries.add(inputs, outputs, matrices=experts)
            target = LoraTarget((experts, outputs, inputs), partial(split, layer.first_entry))
            yield (
                f"{path}.{name}",
                target._replace(is_routed=True, is_transposed=self._is_transposed),
            )

    def flops_per_token(self) -> dict[torch.dtype, int]:
        gate_up, down = map(self.get_parameter, ("gate_up_proj", "down_proj"))
        return {down.dtype: 2 * (gate_up.numel() + down.numel())}

    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        ids, weights = routing
        lora = context.attn_metadata.lora
        gated = self._apply_gate(self._project("gate_up_proj", x, lora))
        outputs = self._project("down_proj", gated, lora)  # [experts, tokens, hidden]
        tokens = torch.arange(len(x), device=x.device)[:, None]
        return (outputs[ids, tokens] * weights[..., None]).sum(1).to(x.dtype)

    def _matrices(self, name: str) -> Tensor:
        """Returns a view of a weight: [experts, inputs, outputs]."""
        weight = self.get_parameter(name)
        return weight if self._is_transposed else weight.mT

    def _project(self, name: str, x: Tensor, lora: LoraBatch | None) -> Tensor:
        x, bias = (
            x.contiguous().expand(self.num_experts, -1, -1),
            self._parameters.get(f"{name}_bias"),
        )
        product = torch.bmm(x, self._matrices(name))
        if self._lora and lora and lora.adapts_experts:  # as if each expert were a head
            add_lora(product.transpose(0, 1), x.transpose(0, 1), self._lora[name], lora)
        return product if bias is None else product + bias[:, None]
