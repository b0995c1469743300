"""Replaces modules by Baton's layers, where a trial shows that they compute the same.

No class name is trusted. A module is run on inputs from tiny to huge, so that an epsilon or a
clamp shows, and compared with the formula of Baton's layer. Any other module stays as it is.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import signature
from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from baton.layers.attention import AttentionSpec
from baton.layers.mlp import GELU_TANH, SILU, GateActivation
from baton.layers.parameter import FixedDtypeParameter
from baton.layers.qk_norm import QKNormSpec
from baton.layers.rope import RotaryEmbedding
from baton.models.transformers_impl.adapters import (
    AttentionAdapter,
    Conv1DAdapter,
    DenseExperts,
    EmbeddingAdapter,
    ExpertsAdapter,
    LinearAdapter,
    MLPAdapter,
    RMSNormAdapter,
)
from baton.models.transformers_impl.dry_run import (
    DryRun,
    ModuleCall,
    is_close,
    noise,
    random_weights,
)
from baton.models.transformers_impl.inspection import Inspection
from baton.models.transformers_impl.interface import Adapter
from baton.models.transformers_impl.refusal import UnsupportedModelError
from baton.models.weight_names import module_loaders

_MLP_PARTS = "gate_proj", "up_proj", "down_proj"
_ATTENTION_PARTS = "q_proj", "k_proj", "v_proj", "o_proj"
# Ways to take one angle for each pair from transformers' cosines, which most models repeat.
_ANGLE_LAYOUTS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x[..., : x.shape[-1] // 2],
    lambda x: x[..., ::2],
    lambda x: x,
)


def replace_modules(root: nn.Module, adapt: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replaces each module for which `adapt` returns another. Parents go before their children."""
    replacements: dict[nn.Module, nn.Module | None] = {}

    def visit(parent: nn.Module) -> None:
        for name, child in parent._modules.items():
            if child is None:
                continue
            if child not in replacements:
                replacements[child] = adapt(child)
                if replacements[child] is None:
                    visit(child)
            if (replacement := replacements[child]) is not None:
                parent._modules[name] = replacement

    visit(root)


def adapt_embeddings(original: nn.Module) -> EmbeddingAdapter:
    with random_weights(original):
        weight, token_ids = original.get_parameter("weight"), torch.arange(1, 4)
        looked_up = original(token_ids[None])[0]
        scale = float(looked_up.norm() / weight[token_ids].norm())
        if len([*original.parameters()]) > 1 or not is_close(looked_up, weight[token_ids] * scale):
            raise UnsupportedModelError("its token embeddings are more than a scaled table")
        # The rows of this table overlap, so that it takes no memory.
        narrow = noise(sum(weight.shape)).bfloat16().as_strided(weight.shape, (1, 1))
        scaled = functional_call(original, {"weight": narrow}, token_ids[None])[0]
        rounds_scale = torch.equal(scaled, narrow[token_ids] * torch.tensor(scale).bfloat16())
    return EmbeddingAdapter(len(weight), weight.shape[1], scale, rounds_scale)


def adapt_matmul(module: nn.Module) -> Adapter | None:
    """Adapts linear layers and experts, which a dry run could not afford to compute."""
    if isinstance(module, nn.Linear) and _has_model_dtype(module) and _is_plain_linear(module):
        outputs, inputs = module.get_parameter("weight").shape
        return LinearAdapter(inputs, outputs, module.bias is not None)
    if type(module) is Conv1D:
        return Conv1DAdapter(module.nx, module.nf, bias=True)
    if not hasattr(module, "_apply_gate"):  # the mark of transformers' experts interface
        return None
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise UnsupportedModelError("its experts are not gated feed-forward blocks")
    weights = dict(module.named_parameters())
    if weights.keys() == {"gate_up_proj", "down_proj"} and not module.is_transposed:
        shape = weights["down_proj"].shape
        gate, up = _trial_inputs(shape[2], 1), _trial_inputs(shape[2], 2)
        gated = cast(Callable[[Tensor], Tensor], module._apply_gate)(torch.cat([gate, up], 1))
        if activation := _find_activation(module, gate, up, gated):
            return ExpertsAdapter(shape, activation)
    return DenseExperts(module)


class Fusion:
    """Adapts the norms, feed-forward blocks and attention blocks of an inspected model."""

    def __init__(self, inspection: Inspection, max_len: int, device: torch.device) -> None:
        self._inspection, self._sample = inspection, inspection.sample
        self._max_len, self._device = max_len, device
        self._tables: dict[object, Tensor] = {}

    def adapt_norm(self, module: nn.Module) -> RMSNormAdapter | None:
        weights, calls = dict(module.named_parameters()), self._sample.calls.get(module)
        if not calls or weights.keys() != {"weight"} or not _has_model_dtype(module):
            return None
        shape = weights["weight"].shape
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not isinstance(eps, float) or not all(
            len(call.args) == 1 and not call.kwargs and call.args[0].shape[-1:] == shape
            for call in calls
        ):
            return None
        given = calls[0].args[0]
        x = _trial_inputs(shape[0], 0).repeat(given[..., 0].numel(), 1)
        with random_weights(module):
            normed = torch.cat([module(part.view(given.shape)) for part in x.chunk(_ROWS)])
            weight = module.get_parameter("weight")
            for offset in 0.0, 1.0:
                if is_close(normed, torch.rms_norm(x, shape, weight + offset, eps)):
                    with torch.device("meta"):
                        return RMSNormAdapter(shape[0], eps, offset)
        return None

    def adapt_block(self, module: nn.Module) -> Adapter | None:
        calls = self._sample.calls.get(module, ())
        if len(calls) != 1 or not _has_model_dtype(module):
            return None
        if parts := self._linears(module, _MLP_PARTS):
            return self._adapt_mlp(module, calls[0], parts)
        if parts := self._linears(module, _ATTENTION_PARTS):
            return self._adapt_attention(module, calls[0], parts)
        return None

    def _linears(self, module: nn.Module, names: tuple[str, ...]) -> list[LinearAdapter]:
        """Returns the children of these names, if all are linear layers that are only called."""
        children = [getattr(module, name, None) for name in names]
        linears = [
            child
            for child in children
            if type(child) is LinearAdapter
            and len(self._sample.inputs.get(child, ())) == 1
            and child not in self._sample.torch_calls.read
        ]
        return linears if len(linears) == len(names) else []

    def _adapt_mlp(
        self, module: nn.Module, call: ModuleCall, parts: list[LinearAdapter]
    ) -> MLPAdapter | None:
        gate, up, down = parts
        has_other_weights = {*module.parameters()} != {*nn.ModuleList(parts).parameters()}
        if has_other_weights or len({part.bias is None for part in parts}) > 1:
            return None
        if len(call.args) != 1 or call.kwargs or not (trial := _Trial.of(module, call, parts)):
            return None
        outputs = trial.outputs
        activation = _find_activation(module, outputs[gate], outputs[up], trial.input_of(down))
        return MLPAdapter(down, activation) if activation else None

    def _adapt_attention(
        self, module: nn.Module, call: ModuleCall, parts: list[LinearAdapter]
    ) -> AttentionAdapter | None:
        specs, (q_proj, k_proj, v_proj, o_proj) = self._inspection.specs, parts
        own = [i for i, each in enumerate(self._sample.attention_calls) if each.module is module]
        # A block that shares KV hands it on in an argument or a result.
        if len(own) != 1 or any(spec.kv_source is not None for spec in specs):
            return None
        [index], has_bias = own, q_proj.bias is not None
        spec, norm = specs[index], getattr(module, "q_norm", None)
        qk_norm = (
            QKNormSpec(norm.eps, weight_offset=norm.offset)
            if isinstance(norm, RMSNormAdapter)
            else None
        )
        adapter = AttentionAdapter(
            index,
            spec,
            None,
            o_proj.out_features,
            input_size=q_proj.in_features,
            qkv_bias=has_bias,
            output_bias=o_proj.bias is not None,
            qk_norm=qk_norm,
        )
        adapter.in_features, adapter.out_features = q_proj.in_features, o_proj.out_features
        if _stored_shapes(adapter) != _stored_shapes(module):
            return None
        if not (trial := _Trial.of(module, call, parts)):
            return None
        [attention] = trial.run.attention_calls
        query, key, value = attention.by_token
        if not (
            is_close(value, trial.outputs[v_proj])
            and is_close(trial.input_of(o_proj), trial.run.attention_outputs[0])
            and attention.options.get("s_aux") is trial.weights.get("sinks")
        ):
            return None
        unrotated = [
            _normed_heads(trial.outputs[projection], spec, trial.weights.get(name), qk_norm)
            for projection, name in ((q_proj, "q_norm.weight"), (k_proj, "k_norm.weight"))
        ]
        rotated, unrotated_heads = torch.cat([query, key], 1), torch.cat(unrotated, 1)
        if is_close(rotated, unrotated_heads):
            return adapter
        adapter.rope = self._find_rope(call, unrotated_heads, rotated)
        return adapter if adapter.rope else None

    def _find_rope(
        self, call: ModuleCall, heads: Tensor, rotated: Tensor
    ) -> RotaryEmbedding | None:
        """Returns the RoPE that turns `heads` into `rotated`, given what the block was passed."""
        for rotary, rotary_call in self._rotary_calls(call):
            cos_sin = torch.stack(rotary_call.output, 2)[0]
            for layout in _ANGLE_LAYOUTS:
                for interleaved in False, True:
                    angles = layout(cos_sin)
                    if 2 * angles.shape[2] <= heads.shape[2] and is_close(
                        rotated, _rotate(heads, angles, interleaved)
                    ):
                        key = id(rotary_call), layout
                        if key not in self._tables:
                            table = layout(self._at_all_positions(rotary, rotary_call))
                            self._tables[key] = table.to(self._device).contiguous()
                        return RotaryEmbedding(self._tables[key], interleaved)
        return None

    def _rotary_calls(self, call: ModuleCall) -> Iterator[tuple[nn.Module, ModuleCall]]:
        """Yields the calls whose result, a pair of tensors, was passed to this one."""
        pairs = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, tuple)]
        for module, calls in self._sample.calls.items():
            for other in calls:
                if any(other.output is pair for pair in pairs) and not any(module.parameters()):
                    shapes = [(*each.shape[:2], each.ndim) for each in other.output]
                    if shapes == [(1, _ROWS, 3)] * 2:
                        yield module, other

    def _at_all_positions(self, rotary: nn.Module, call: ModuleCall) -> Tensor:
        """Repeats a call to a rotary embedding for every position: [positions, 2, angles]."""

        def widen(argument: object) -> object:
            if isinstance(argument, Tensor) and not argument.is_floating_point():
                return torch.arange(self._max_len).expand(*argument.shape[:-1], -1)
            return argument

        with torch.device("cpu"):
            kwargs = {name: widen(value) for name, value in call.kwargs.items()}
            table = torch.stack(rotary(*map(widen, call.args), **kwargs), 2)[0]
        if not is_close(table[self._inspection.positions], torch.stack(call.output, 2)[0]):
            raise UnsupportedModelError("its rotary embedding depends on more than a position")
        return table


class _Trial:
    """A call to a block in which its linear layers return given values."""

    def __init__(self, module: nn.Module, call: ModuleCall, parts: list[LinearAdapter]) -> None:
        self.outputs: dict[Adapter, Tensor] = {
            part: _trial_inputs(part.out_features, seed) for seed, part in enumerate(parts, 1)
        }
        self.x, self.run = _trial_inputs(parts[0].in_features, 0), DryRun(self.outputs)
        args, kwargs = call.args, call.kwargs
        if args:
            args = self.x[None], *args[1:]
        else:
            kwargs = kwargs | {"hidden_states": self.x[None]}
        with random_weights(module), self.run.as_current():
            self.weights = dict(module.named_parameters())
            self.result = module(*args, **kwargs)

    @classmethod
    def of(cls, module: nn.Module, call: ModuleCall, parts: list[LinearAdapter]) -> "_Trial | None":
        """Returns None unless the last part gives the result, and the others get the input."""
        given = call.args[0] if call.args else call.kwargs.get("hidden_states")
        if not isinstance(given, Tensor) or given.numel() != _ROWS * parts[0].in_features:
            return None
        trial = cls(module, call, parts)
        result, *others = tree_leaves(trial.result)
        is_plain = is_close(result, trial.outputs[parts[-1]]) and others in ([], [None])
        inputs = (trial.input_of(part) for part in parts[:-1])
        return trial if is_plain and all(is_close(x, trial.x) for x in inputs) else None

    def input_of(self, part: LinearAdapter) -> Tensor:
        return self.run.inputs[part][0][0]


_MAGNITUDES = 1e-4, 1e-2, 1.0, 10.0, 1e4  # one for each token of `Inspection.sample`
_ROWS = len(_MAGNITUDES)


def _trial_inputs(size: int, seed: int) -> Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, device="cpu")
    return noise(_ROWS * size, seed).view(_ROWS, size) * magnitudes[:, None]


def _is_plain_linear(module: nn.Linear) -> bool:
    """Whether a subclass computes what `nn.Linear` does. It is tried with a few of its rows."""
    if type(module).forward is nn.Linear.forward:
        return True
    takes_one_input = len(signature(module.forward).parameters) == 1
    if not takes_one_input or dict(module.named_parameters()).keys() - {"weight", "bias"}:
        return False
    x = _trial_inputs(module.in_features, 0)
    with random_weights(module), suppress(RuntimeError):  # it may count on all its rows
        few = {name: weight[:8].contiguous() for name, weight in module.named_parameters()}
        narrow = {name: weight.bfloat16() for name, weight in few.items()}
        dtype = getattr(functional_call(module, narrow, x.bfloat16()), "dtype", None)
        expected = nn.functional.linear(x, **few)
        return dtype is torch.bfloat16 and is_close(functional_call(module, few, x), expected)
    return False


def _has_model_dtype(module: nn.Module) -> bool:
    return not any(type(weight) is FixedDtypeParameter for weight in module.parameters())


def _stored_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    loaders = module_loaders(nn.ModuleDict({"block": module}))
    return {name: loader.shape for name, loader in loaders.items()}


def _find_activation(
    module: nn.Module, gate: Tensor, up: Tensor, gated: Tensor
) -> GateActivation | None:
    """Returns the activation that makes `gated`. Its constants are among the module's."""
    numbers = [0.0, *(value for value in vars(module).values() if type(value) is float)]
    candidates = [SILU, GELU_TANH, *(GateActivation(limit=limit) for limit in numbers)]
    candidates += [GateActivation(alpha, 0.0, 1.0, limit) for alpha in numbers for limit in numbers]
    for candidate in candidates:
        alpha, beta, up_offset, limit = candidate
        g, u = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
        if is_close(gated, g * (alpha * g + beta * g**3).sigmoid() * (u + up_offset)):
            return candidate
    return None


def _normed_heads(
    projected: Tensor, spec: AttentionSpec, weight: Tensor | None, norm: QKNormSpec | None
) -> Tensor:
    heads = projected.view(len(projected), -1, spec.head_dim)
    if weight is None or norm is None:
        return heads
    return torch.rms_norm(heads, [spec.head_dim], weight + norm.weight_offset, norm.eps)


def _rotate(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """heads: [tokens, heads, head_dim]; cos_sin: [tokens, 2, rotated dimensions / 2]"""
    pairs, rest = heads.tensor_split([2 * cos_sin.shape[2]], 2)
    x, y = (pairs[..., 0::2], pairs[..., 1::2]) if interleaved else pairs.chunk(2, 2)
    cos, sin = cos_sin.chunk(2, 1)
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], 3 if interleaved else 2)
    return torch.cat([turned.flatten(2), rest], 2)
