"""The CPU's counterpart of CUDA graphs: a small decode step repeats its recorded kernel calls.

Between those calls, Python would take a quarter of a small model's step.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from baton import _native
from baton.models.base import CausalLM, ForwardContext

log = logging.getLogger(__name__)

MOST_TOKENS = 8  # a tape keeps every layer's activations, and a larger step hardly notices Python
_PER_STEP = (
    "positions",
    "slot_mapping",
    "rows",
    "query_start_loc",
    "seq_lens",
    "counts",
)  # of a PagedBatch


class _Recording(NamedTuple):
    tape: _native.Tape
    inputs: list[Tensor]
    hidden: Tensor


class _TorchWork(TorchFunctionMode):
    """Notes the torch functions that may touch a tensor's values. A tape would leave them out."""

    _HARMLESS = frozenset(("__get__", "__len__", "size", "dim", "new_empty", "empty_like", "empty"))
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
        is_view = name in self._VIEWS and _memory(result) == _memory(args[0])
        if not is_view and name not in self._HARMLESS:
            self.names.add(name)
        return result


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class TapedForward:
    """A model's `forward`, for one cache and one tensor of block tables."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._recordings: dict[int, _Recording | None] = {}  # by tokens; None if it cannot be taped

    def __call__(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """The result is valid until the next call."""
        tokens = len(embeddings)
        if tokens > min(len(context.attn_metadata.rows), MOST_TOKENS) or context.last_tokens:
            return self._model.forward(embeddings, context)
        inputs = [embeddings, *(getattr(context.attn_metadata, name) for name in _PER_STEP)]
        if tokens not in self._recordings:
            return self._record([tensor.clone() for tensor in inputs], context)
        if (recording := self._recordings[tokens]) is None:
            return self._model.forward(embeddings, context)

        for recorded, current in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(current)
        recording.tape.replay()
        for layer in range(self._model.kv_spec.layers - bool(self._model.mtp_layer)):
            context.on_kv_written(layer)
        return recording.hidden

    def _record(self, inputs: list[Tensor], context: ForwardContext) -> Tensor:
        embeddings, *places = inputs
        per_step: dict[str, Any] = dict(zip(_PER_STEP, places, strict=True))
        context = replace(context, attn_metadata=replace(context.attn_metadata, **per_step))
        tape, missed, tokens = _native.Tape(), _TorchWork(), len(embeddings)
        with missed:
            hidden = tape.record(lambda: self._model.forward(embeddings, context))
        if missed.names:
            log.debug("steps of %d tokens stay in Python: they call %s", tokens, missed.names)
        self._recordings[tokens] = None if missed.names else _Recording(tape, inputs, hidden)
        return hidden
