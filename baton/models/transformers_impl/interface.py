"""Registers Baton in transformers' attention interface, and routes its calls to the current pass.

Many models pass no extra arguments down to their layers, so the pass is a context variable.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from baton.layers.context import ForwardContext
from baton.layers.lora import LoraBatch

ATTENTION = "baton"  # transformers builds no mask for it, and so reads no position on the host
MASKED_ATTENTION = "baton_masked"  # gets a `DescribedMask`

# (batch, head, query positions, key positions) -> whether each query sees each key
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class AttentionCall(NamedTuple):
    """The arguments of one call to the attention function."""

    module: nn.Module
    query: Tensor  # [1, heads, tokens, head_dim], after RoPE
    key: Tensor
    value: Tensor
    mask: object
    options: Mapping[str, Any]

    @property
    def by_token(self) -> list[Tensor]:
        """The query, key and value as [tokens, heads, dim]."""
        return [each[0].transpose(0, 1) for each in (self.query, self.key, self.value)]


class DescribedMask(Tensor):
    """Stands in for a mask, and keeps the rule that it would be built from."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rule: MaskFunction  # whatever is computed from the mask is a plain tensor, with no rule
    chunk_size: int | None

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        return self if part.shape == self.shape and part._is_view() else part


class Adapter(nn.Module, ABC):
    """One of Baton's layers, which takes calls in the form that transformers' layer does."""

    in_features: int
    out_features: int

    def __call__(self, hidden_states: Tensor, *routing: Tensor) -> Any:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        return current_pass().compute(self, x, *routing).view(*hidden_states.shape[:-1], -1)

    @abstractmethod
    def compute(self, context: ForwardContext, x: Tensor, *routing: Tensor) -> Tensor:
        """[tokens, in_features] -> [tokens, out_features]"""


class Pass(ABC):
    """One forward pass through transformers' model, which does the parts that are Baton's."""

    hidden: Tensor | None = None  # the input of the LM head: [tokens, hidden]
    lora: LoraBatch | None = None

    def run(self, model: nn.Module, token_ids: Tensor, positions: Tensor | None) -> Any:
        """Runs the tokens as one row, and returns transformers' output."""
        given = {} if positions is None else {"position_ids": positions[None].long()}
        with self.as_current():
            return model(input_ids=token_ids[None].long(), use_cache=False, **given)

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _CURRENT_PASS.set(self)
        try:
            yield
        finally:
            _CURRENT_PASS.reset(token)

    @abstractmethod
    def attend(self, call: AttentionCall) -> Tensor:
        """Returns [tokens, heads, value_dim]."""

    @abstractmethod
    def compute(self, adapter: Adapter, x: Tensor, *routing: Tensor) -> Tensor:
        """Returns the adapter's output."""

    @abstractmethod
    def logits(self, vocab_size: int) -> Tensor:
        """Returns what the LM head gives back to transformers, once `hidden` is set."""


_CURRENT_PASS = ContextVar[Pass]("current_pass")
current_pass = _CURRENT_PASS.get


def use_attention(model: nn.Module, name: str) -> None:
    for module in model.modules():  # some keep a copy of the config
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    call = AttentionCall(module, query, key, value, attention_mask, options)
    return current_pass().attend(call)[None], None


def _describe_mask(
    kv_length: int, mask_function: MaskFunction, local_size: int | None = None, **_: object
) -> DescribedMask:
    mask = torch.zeros(1, 1, kv_length, kv_length).as_subclass(DescribedMask)
    mask.rule, mask.chunk_size = mask_function, local_size
    return mask


AttentionInterface.register(ATTENTION, _attend)
AttentionInterface.register(MASKED_ATTENTION, _attend)
AttentionMaskInterface.register(MASKED_ATTENTION, _describe_mask)
