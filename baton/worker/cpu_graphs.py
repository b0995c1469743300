"""The CPU's counterpart of CUDA graphs: a small decode step replays its recorded kernel calls.

Between those calls, Python would take a quarter of a small model's step.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import fields, is_dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from baton import _native
from baton.core.units import ceil_div
from baton.layers.context import ForwardContext
from baton.models.base import CausalLM

log = logging.getLogger(__name__)

# The graphs keep every layer's activations, and a larger step hardly notices Python.
MAX_TOKENS = 16
_ALLOCATIONS = frozenset(("new_empty", "empty_like", "empty"))

_GraphKey = tuple[int, bool | None]  # the tokens, and with adapters whether those change experts


class CpuGraph(NamedTuple):
    """The native kernel calls of one forward pass, and the tensors that they read and write."""

    tape: _native.Tape
    inputs: list[Tensor]
    hidden: Tensor


class CpuGraphs:
    """Stands in for a model's `forward`, and replays a `CpuGraph` for each small decode step."""

    def __init__(self, model: CausalLM, persistent: Collection[Tensor]) -> None:
        """`persistent` are the tensors that every step shares besides the KV cache.

        Every other tensor in a `ForwardContext` is an input, and is copied in before each replay.
        """
        self._model = model
        self._persistent = {_storage(tensor) for tensor in persistent}
        self._graphs: dict[_GraphKey, CpuGraph | None] = {}  # None if it cannot be replayed
        self._memory: dict[int, Tensor] = {}  # bytes for the nth activation of every graph

    def __call__(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Returns the final hidden states, which are valid until the next call."""
        tokens = len(embeddings)
        if tokens > min(len(context.attn_metadata.rows), MAX_TOKENS) or context.last_tokens:
            return self._model.forward(embeddings, context)
        if context.attn_metadata.chunks is None:  # its context may have further inputs
            return self._model.forward(embeddings, context)
        lora = context.attn_metadata.lora
        if (key := (tokens, lora.adapts_experts if lora else None)) not in self._graphs:
            return self._record(key, embeddings, context)
        if (graph := self._graphs[key]) is None:
            return self._model.forward(embeddings, context)

        for recorded, current in zip(graph.inputs, self._inputs(embeddings, context), strict=True):
            recorded.copy_(current)
        graph.tape.replay()
        for layer in range(self._model.kv_spec.layers - bool(self._model.mtp_layer)):
            context.on_kv_written(layer)
        return graph.hidden

    def _inputs(self, embeddings: Tensor, context: ForwardContext) -> list[Tensor]:
        distinct = {id(each): each for each in _tensors(replace(context, kv_cache={}))}
        return [embeddings, *(x for x in distinct.values() if _storage(x) not in self._persistent)]

    def _record(self, key: _GraphKey, embeddings: Tensor, context: ForwardContext) -> Tensor:
        # The graph needs input tensors of its own. `deepcopy` takes whatever is in its memo as
        # already copied, so this rebuilds the context around clones and shares the rest.
        memo: dict[int, object] = {id(tensor): tensor for tensor in _tensors(context)}
        memo |= {id(tensor): tensor.clone() for tensor in self._inputs(embeddings, context)}
        memo[id(context.on_kv_written)] = context.on_kv_written
        embeddings, context = deepcopy((embeddings, context), memo)

        tape, torch_calls, tokens = _native.Tape(), _TorchCalls(), len(embeddings)
        memory = dict(self._memory)
        with _SharedActivations(memory, tokens), torch_calls:
            hidden = tape.record(lambda: self._model.forward(embeddings, context))
        if torch_calls.names:
            log.debug("steps of %d tokens stay in Python: they call %s", tokens, torch_calls.names)
            self._graphs[key] = None
        else:
            self._memory = memory
            self._graphs[key] = CpuGraph(tape, self._inputs(embeddings, context), hidden)
        return hidden


class _SharedActivations(TorchFunctionMode):
    """Puts the nth new tensor of each graph in the same memory, as no two graphs run at once."""

    def __init__(self, memory: dict[int, Tensor], tokens: int) -> None:
        self._memory, self._tokens, self._indices = memory, tokens, count()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__ not in _ALLOCATIONS or not result.is_contiguous():
            return result
        index = next(self._indices)
        if index not in self._memory or len(self._memory[index]) < result.nbytes:
            size_bytes = ceil_div(result.nbytes, self._tokens) * MAX_TOKENS
            self._memory[index] = torch.empty(size_bytes, dtype=torch.uint8)
        return self._memory[index][: result.nbytes].view(result.dtype).view(result.shape)


class _TorchCalls(TorchFunctionMode):
    """Collects the torch functions that may touch a tensor's values, which a replay would skip."""

    _HARMLESS = _ALLOCATIONS | {
        "__get__",
        "__len__",
        "size",
        "dim",
        "is_contiguous",
        "split_with_sizes",
    }
    _VIEWS = frozenset(("__getitem__", "view", "flatten", "unflatten", "reshape"))

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        is_view = name in self._VIEWS and _storage(result) == _storage(args[0])
        if not is_view and name not in self._HARMLESS:
            self.names.add(name)
        return result


def _tensors(value: object) -> Iterator[Tensor]:
    """Yields every tensor in a nest of dataclasses, tuples, lists and dicts, in a fixed order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors(getattr(value, field.name))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
