"""The family of every architecture that transformers computes."""

import json
import re
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.errors import BatonError
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.attention import AttentionBase, PagedAttention
from baton.layers.context import ForwardContext
from baton.layers.embedding import Embedding
from baton.layers.linear import Linear
from baton.layers.lora import LoraEntries, NamedTargets
from baton.layers.mlp import AttentionMetadata
from baton.layers.moe import Experts
from baton.layers.parameter import empty_parameter
from baton.layers.quantization.registry import QuantMethodSelector
from baton.models.base import CausalLM
from baton.models.decoder import LayerInputs
from baton.models.tied_embeddings import LM_HEAD_NAME
from baton.models.transformers_impl import builder, fusion
from baton.models.transformers_impl.adapters import (
    AttentionAdapter,
    Conv1DAdapter,
    DenseExperts,
    ExpertsAdapter,
    HeadStandIn,
    LinearAdapter,
)
from baton.models.transformers_impl.dry_run import DryRun, random_weights
from baton.models.transformers_impl.inspection import inspect
from baton.models.transformers_impl.interface import Adapter, AttentionCall, Pass
from baton.models.transformers_impl.lora import LoraSupport
from baton.models.transformers_impl.names import WeightNames
from baton.models.transformers_impl.refusal import UnsupportedModelError, failing_as, refusing
from baton.models.transformers_impl.sharding import shard_model

_PREFIX = "wrapped."  # of the names of transformers' weights in this module
_UNUSED = "unused."
_MAX_STACK_ELEMENTS = 1 << 26  # of a weight with three dimensions, which a dry run has to copy
_FP8_MULTIPLE = 16  # of a quantized layer's sizes
_OVERFLOWS_FLOAT16 = re.compile("gemma|gpt_oss|^glm4(v_text)?$")  # in a text config's model_type
# These do not change what given weights compute.
_NOT_IN_EFFECTIVE_CONFIG = {
    *("architectures", "transformers_version", "dtype", "use_cache", "tie_word_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings"),
}


class TransformersModel(CausalLM):
    """transformers' model, with Baton's attention function and as many of its layers as fit.

    Building it raises unless dry runs show that its results would be transformers' own.
    """

    implementation = f"transformers {transformers.__version__}"
    unused_prefixes = (_UNUSED,)

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        self._architecture = model_config.architecture
        with refusing(self._architecture):
            self.wrapped = wrapped = builder.build_model(model_config, max_len)
            self._names = WeightNames(wrapped)
            self._buffers_in_model_dtype = builder.declare_weights(wrapped)
            builder.freeze_rope(wrapped, max_len)
            self._adapt_vocabulary(model_config.vocab_size)
            fusion.replace_modules(wrapped, fusion.adapt_matmul)
            self._check_stacks()
            with random_weights(self), failing_as("its forward pass fails on token ids alone"):
                found = inspect(wrapped, self.vocab_size, max_len, model_config.max_positions)
            if any(isinstance(each, Conv1DAdapter) for each in found.sample.torch_calls.read):
                raise UnsupportedModelError("it reads the weight of a Conv1D layer itself")
            self._unused = self._drop_unused(found.used)
            self._names.check_conversions(wrapped, self._unused)
            self._check_ties()
            fuser = fusion.Fusion(found, max_len, device)
            fusion.replace_modules(wrapped, fuser.adapt_norm)
            fusion.replace_modules(wrapped, fuser.adapt_block)

        model_type = wrapped.config.get_text_config().model_type
        self.overflows_float16 = bool(_OVERFLOWS_FLOAT16.search(model_type))
        self._logit_scaler = found.logit_scaler
        self._read_directly = found.sample.torch_calls.read
        self._inspected = found.sample.torch_calls.inspected
        self._lora_support = LoraSupport(found.sample, len(found.positions))
        calls = found.sample.attention_calls
        self._attention_blocks = {
            call.module: spec for call, spec in zip(calls, found.specs, strict=True)
        }
        fused = {m.layer_index for m in wrapped.modules() if isinstance(m, AttentionAdapter)}
        self._paged_attention = [
            PagedAttention(index, spec)
            for index, spec in enumerate(found.specs)
            if index not in fused
        ]
        self.paged_attention = nn.ModuleList(self._paged_attention)
        for module, inputs in found.sample.inputs.items():
            if isinstance(module, ExpertsAdapter):
                module.top_k = inputs[0][1].shape[1]

    @classmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        with refusing(model_config.architecture):
            config = builder.read_config(model_config).get_text_config()
        settings: JsonObject = json.loads(config.to_json_string(use_diff=False))
        return {
            key: value
            for key, value in settings.items()
            if key not in _NOT_IN_EFFECTIVE_CONFIG and not key.startswith("_")
        }

    def add_mtp_layer(self) -> None:
        raise BatonError(
            "--speculative-config: mtp needs one of Baton's own families, and this model runs "
            "through transformers; the other methods take any model"
        )

    def shard_weights(self, group: TensorParallelGroup) -> None:
        with refusing(self._architecture, f" on {group.shard.size} ranks"):
            shard_model(self.wrapped, group, self._attention_blocks, self._read_directly)
            if self.lm_head:
                self.lm_head.shard_weights(group)
            first = torch.zeros(2, dtype=torch.long, device="cpu")
            with random_weights(self), failing_as("its code needs every head on each rank"):
                calls = DryRun().record(self.wrapped, first, first).attention_calls
            for call, layer in zip(calls, self._paged_attention, strict=True):
                spec, shard = layer.spec, group.shard
                own = shard.heads(spec.heads, spec.kv_heads), shard.kv_heads(spec.kv_heads)
                given = call.query.shape[1], call.value.shape[1]
                if given not in (tuple(map(len, own)), (spec.heads, spec.kv_heads)):
                    raise UnsupportedModelError("its plan does not divide attention by heads")

    def quantize(self, selector: QuantMethodSelector) -> None:
        """Quantizes the linear layers and the experts. Routers keep their precision."""
        modules = dict(self.wrapped.named_modules())
        experts = (m for m in modules.values() if isinstance(m, ExpertsAdapter | DenseExperts))
        router_sizes = {module.num_experts for module in experts}
        is_packed = bool(selector.scheme.packed_formats)
        # Packed codes have neither the shape nor the dtype that a model's code may ask them for.
        unquantizable = self._inspected if is_packed else self._read_directly
        layers = {
            path: module
            for path, module in modules.items()
            if isinstance(module, Linear | Experts)
            and not isinstance(module, Conv1DAdapter)
            and module not in unquantizable
        }
        if is_packed and any(isinstance(module, Conv1DAdapter) for module in modules.values()):
            raise BatonError(
                f"{self._architecture} cannot have weights in {selector.scheme.name}, because it "
                "stores its matrices transposed; serve an unquantized checkpoint"
            )
        if not layers and not is_packed:
            raise BatonError(
                f"{self._architecture} cannot have FP8 weights, because it stores its matrices "
                "transposed or multiplies them itself; serve it without --quantization"
            )
        for path, layer in layers.items():
            if not isinstance(layer, LinearAdapter) or not (
                layer.outputs.full_size in router_sizes
                or layer.outputs.full_size % _FP8_MULTIPLE
                or layer.inputs.full_size % _FP8_MULTIPLE
            ):
                layer.quantize(selector, path)

    def enable_lora(self, path: str, entries: LoraEntries) -> NamedTargets:
        return self._lora_support.enable_lora(self, entries)

    def weight_name(self, stored: str) -> str:
        if stored.startswith(_PREFIX) or stored in self._head_names.values():
            return stored
        if (name := self._names.own_name(stored, self._unused)) is None:
            return _UNUSED + stored
        return self._head_names.get(name, _PREFIX + name)

    def module_path(self, own_name: str) -> str:
        return own_name.removeprefix(_PREFIX).rpartition(".")[0]

    def on_allocated(self) -> None:
        like = self.output_embeddings
        for module in self.wrapped.modules():
            for name, buffer in module.named_buffers(recurse=False):
                has_model_dtype = (module, name) in self._buffers_in_model_dtype
                setattr(module, name, buffer.to(like if has_model_dtype else like.device))

    def record_layer_inputs(self, layer_inputs: LayerInputs) -> None:
        """Has each decoder layer give its input to an EAGLE-3 drafter."""

        def record(index: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
            layer_inputs.record_sum(index, args[0][0])

        count = len(self.attention_layers)
        lists = (m for m in self.wrapped.modules() if isinstance(m, nn.ModuleList))
        if (layers := next((each for each in lists if len(each) == count), None)) is None:
            raise BatonError(f"{self._architecture} has no plain stack of layers for it to read")
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(record, index))

    @property
    def embeddings(self) -> Embedding:
        return self._embeddings[0]

    @property
    def attention_layers(self) -> list[AttentionBase]:
        return sorted(super().attention_layers, key=lambda layer: layer.layer_index)

    def embed(self, token_ids: Tensor, batch: AttentionMetadata | None = None) -> Tensor:
        """Returns the ids. transformers embeds them itself, since some models read them twice."""
        return token_ids

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        step = _Step(context, self._paged_attention, self.group)
        step.run(self.wrapped, embeddings, context.attn_metadata.positions)
        assert step.hidden is not None
        if context.last_tokens:
            return step.hidden.index_select(0, context.last_tokens.logits_indices)
        return step.hidden.contiguous()

    def compute_logits(
        self, hidden: Tensor, out: Tensor | None = None, context: ForwardContext | None = None
    ) -> Tensor:
        logits = super().compute_logits(hidden, out, context)
        if self.head_bias is not None:
            logits += self.head_bias
        return self._logit_scaler.forward(logits)

    def _adapt_vocabulary(self, vocab_size: int) -> None:
        """Replaces the token embeddings, and moves the LM head out of transformers' model."""
        wrapped = self.wrapped
        table, head = wrapped.get_input_embeddings(), wrapped.get_output_embeddings()
        if not isinstance(table, nn.Embedding):
            raise UnsupportedModelError("its token embeddings are not one table")
        if type(head) is not nn.Linear:
            raise UnsupportedModelError("its LM head is not a plain linear layer")
        if head.out_features != vocab_size or table.num_embeddings < vocab_size:
            raise UnsupportedModelError(
                f"it reads {table.num_embeddings:,} tokens and predicts {head.out_features:,}, and "
                f"vocab_size is {vocab_size:,}"
            )
        embeddings = fusion.adapt_embeddings(table)
        self._embeddings = (embeddings,)  # in a tuple, so that it is a submodule only once
        self.ties_head = head.weight is table.weight
        self.lm_head = None if self.ties_head else Embedding(vocab_size, head.in_features)
        self.head_bias = None if head.bias is None else empty_parameter(vocab_size)
        own_names = {id(head.weight): LM_HEAD_NAME, id(head.bias): "head_bias"}
        self._head_names = {
            name: own_names[id(weight)]
            for name, weight in wrapped.named_parameters(remove_duplicate=False)
            if id(weight) in own_names
            and wrapped.get_submodule(name.rpartition(".")[0]) is not table
        }
        for name in self._head_names:  # another module may share the head's bias
            path, _, leaf = name.rpartition(".")
            setattr(wrapped.get_submodule(path), leaf, None)
        replacements: dict[nn.Module, nn.Module] = {table: embeddings}
        replacements[head] = HeadStandIn(embeddings, vocab_size)
        fusion.replace_modules(wrapped, replacements.get)

    def _check_stacks(self) -> None:
        for path, module in self.wrapped.named_modules():
            for name, weight in module.named_parameters(path, recurse=False):
                is_stack = weight.ndim > 2 and weight.numel() > _MAX_STACK_ELEMENTS
                if is_stack and not isinstance(module, Adapter):
                    raise UnsupportedModelError(
                        f"{name} is not behind transformers' experts interface"
                    )

    def _check_ties(self) -> None:
        for name, source in self.wrapped.all_tied_weights_keys.items():
            if name not in self._head_names and not name.startswith(self._unused):
                raise UnsupportedModelError(f"it ties {name} to {source}; only a head can be tied")

    def _drop_unused(self, used: set[nn.Module]) -> tuple[str, ...]:
        """Removes weights that no text needs, such as a vision tower. Returns their prefixes."""
        prefixes, unused = list[str](), set[nn.Module]()
        for path, module in self.wrapped.named_modules():
            if not path.startswith(tuple(prefixes)) and used.isdisjoint(module.modules()):
                prefixes.append(f"{path}.")
                unused.update(module.modules())
        for module in unused:
            module._parameters = dict.fromkeys(module._parameters)
        adapters: dict[nn.Module, nn.Module] = {
            module: nn.Module() for module in unused if isinstance(module, Adapter)
        }
        fusion.replace_modules(self.wrapped, adapters.get)
        return tuple(prefixes)


class _Step(Pass):
    """The forward pass of a step."""

    def __init__(
        self, context: ForwardContext, layers: list[PagedAttention], group: TensorParallelGroup
    ) -> None:
        self._context, self._layers, self._group = context, iter(layers), group
        self.lora = context.attn_metadata.lora

    def attend(self, call: AttentionCall) -> Tensor:
        layer, shard = next(self._layers), self._group.shard
        spec, (queries, keys, values) = layer.spec, call.by_token
        sinks: Tensor | None = call.options.get("s_aux")
        if shard.size == 1:
            return layer.forward(queries, keys, values, self._context, sinks)
        heads = _as_slice(shard.heads(spec.heads, spec.kv_heads))
        sinks = None if sinks is None else sinks[heads]
        if queries.shape[1] < spec.heads:
            return layer.forward(queries, keys, values, self._context, sinks)
        # The plan gives every rank all heads, but a rank's pool holds only its own.
        kv_heads = _as_slice(shard.kv_heads(spec.kv_heads))
        outputs = queries.new_zeros(len(queries), spec.heads, values.shape[2])
        outputs[:, heads] = layer.forward(
            queries[:, heads], keys[:, kv_heads], values[:, kv_heads], self._context, sinks
        )
        return self._group.all_reduce(outputs)

    def compute(self, adapter: Adapter, x: Tensor, *routing: Tensor) -> Tensor:
        return adapter.compute(self._context, x, *routing)

    def logits(self, vocab_size: int) -> Tensor:
        """Returns the logits of no token, so that whatever follows the head launches no kernel."""
        assert self.hidden is not None
        return self.hidden.new_empty(1, 0, vocab_size)


def _as_slice(heads: range) -> slice:
    return slice(heads.start, heads.stop)
