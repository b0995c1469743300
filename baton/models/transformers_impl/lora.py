"""Decides which of transformers' modules take LoRA adapters, and applies those of its routers.

A router is no linear layer: it has a weight, and calls torch's `linear` itself.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from baton.layers.lora import LoraEntries, LoraLayer, LoraTarget, NamedTargets, add_lora
from baton.layers.weight_loader import ShardRange
from baton.models.transformers_impl.adapters import LinearAdapter
from baton.models.transformers_impl.dry_run import DryRun, ModuleCall, random_weights
from baton.models.transformers_impl.interface import Adapter, current_pass


class LoraSupport:
    """Keeps what a dry run of some `tokens` showed about a model's modules."""

    def __init__(self, sample: DryRun, tokens: int) -> None:
        self._tokens = tokens
        for module, calls in sample.inputs.items():
            if isinstance(module, LinearAdapter):
                has_tokens = all(len(x) == tokens for x, *_ in calls)
                module.takes_lora = has_tokens and module not in sample.torch_calls.read
        self._router_calls = {
            module: calls[0]
            for module, calls in sample.calls.items()
            if len(calls) == 1
            and getattr(module._parameters.get("weight"), "ndim", 0) == 2
            and not any(isinstance(each, Adapter) for each in module.modules())
        }

    def enable_lora(self, model: nn.Module, entries: LoraEntries) -> NamedTargets:
        """Yields the targets of the routers. Baton's own layers yield theirs themselves."""
        for path, module in model.named_modules():
            if (call := self._router_calls.get(module)) and self._is_router(module, call):
                outputs, inputs = map(ShardRange.full, module.get_parameter("weight").shape)
                layer = entries.add(inputs.size, outputs.size)
                module.forward = partial(_forward_with_lora, module.forward, layer)
                yield f"{path}.weight", LoraTarget.of_matrix(layer.first_entry, outputs, inputs)

    def _is_router(self, module: nn.Module, call: ModuleCall) -> bool:
        """Returns whether it calls `linear` once, on each token and with its own weight."""
        seen: list[bool] = []

        def note(x: Tensor, weight: Tensor, y: Tensor) -> None:
            is_own = torch.equal(weight.float(), module.get_parameter("weight").float())
            seen.append(is_own and x[..., 0].numel() == self._tokens)

        with random_weights(module), _AfterLinear(note):
            module(*call.args, **call.kwargs)
        return seen == [True]


def _forward_with_lora(
    forward: Callable[..., Any], layer: LoraLayer, *args: Any, **kwargs: Any
) -> Any:
    if not (batch := current_pass().lora):
        return forward(*args, **kwargs)

    def update(x: Tensor, weight: Tensor, y: Tensor) -> None:
        add_lora(y.view(-1, len(weight)), x.reshape(-1, layer.inputs).contiguous(), layer, batch)

    with _AfterLinear(update):
        return forward(*args, **kwargs)


class _AfterLinear(TorchFunctionMode):
    """Calls a function with the input, the weight and the output of each call to `linear`."""

    def __init__(self, callback: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        self._callback = callback

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is nn.functional.linear and len(args) > 1:
            self._callback(args[0], args[1], result)
        return result
