"""Runs transformers' model on the CPU without its weights, to see what its code does.

Activations have their real sizes and random values. Each adapter and the attention function are
replaced by a cheap function of one token, and every other weight is a view of random numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from baton.core.units import ceil_div
from baton.models.transformers_impl.interface import Adapter, AttentionCall, Pass

_NOISE_SIZE = 1 << 22
# On a GPU, these wait for the device or copy from the host. A CUDA graph can do neither.
_HOST_READS = frozenset(
    "item tolist numpy cpu __bool__ __int__ __float__ __index__ __contains__ equal allclose "  # noqa: SIM905
    "nonzero argwhere masked_select masked_scatter unique unique_consecutive bincount "
    "new_tensor".split()
)
_HOST_COPIES = frozenset(("tensor", "as_tensor"))


class ModuleCall(NamedTuple):
    """One call to a module of transformers."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class DryRun(Pass):
    """A forward pass that computes nothing useful, and records everything that it is asked for."""

    def __init__(
        self, outputs: Mapping[Adapter, Tensor] | None = None, logits: Tensor | None = None
    ) -> None:
        """The adapters in `outputs` return those tensors, and the LM head returns `logits`."""
        self._outputs, self._logits = outputs or {}, logits
        self.attention_calls: list[AttentionCall] = []
        self.attention_outputs: list[Tensor] = []
        self.inputs: defaultdict[nn.Module, list[tuple[Tensor, ...]]] = defaultdict(list)
        self.calls: defaultdict[nn.Module, list[ModuleCall]] = defaultdict(list)
        self.torch_calls = _TorchCalls()
        self.output: Any = None

    def record(self, model: nn.Module, token_ids: Tensor, positions: Tensor | None) -> "DryRun":
        """Runs the model, which must have `random_weights`."""
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_hook(self._note, with_kwargs=True))
            self.torch_calls.watch(model, len(token_ids))
            with self.torch_calls:
                self.output = self.run(model, token_ids, positions)
        return self

    def without_values(self) -> "DryRun":
        """Frees the arguments of modules and adapters, which in a large model take gigabytes."""
        self.calls.update({module: [] for module in self.calls})
        self.inputs.update({module: [] for module in self.inputs})
        return self

    def attend(self, call: AttentionCall) -> Tensor:
        query, key, value = call.by_token
        heads, size = query.shape[1], value.shape[2]
        key, value = (_resize(each.mT, heads).mT for each in (key, value))
        self.attention_calls.append(call)
        self.attention_outputs.append((value + _resize(query + key, size) / 2).contiguous())
        return self.attention_outputs[-1]

    def compute(self, adapter: Adapter, x: Tensor, *routing: Tensor) -> Tensor:
        if x.shape[1] != adapter.in_features:
            raise ValueError(f"a layer with {adapter.in_features} inputs was given {x.shape[1]}")
        self.inputs[adapter].append((x.clone(), *routing))
        if adapter in self._outputs:
            return self._outputs[adapter].clone()
        if not x.is_floating_point():  # token ids
            return (x * noise(adapter.out_features)).sin()
        y = _resize(x, adapter.out_features) * noise(adapter.out_features, len(self.inputs)).sign()
        return y * routing[1].square().sum(1, keepdim=True).tanh() if routing else y

    def logits(self, vocab_size: int) -> Tensor:
        assert self.hidden is not None
        zeros = self.hidden.new_zeros(1, 1, vocab_size)
        return zeros if self._logits is None else self._logits.clone()

    def _note(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        self.calls[module].append(ModuleCall(args, kwargs, output))


class _TorchCalls(TorchFunctionMode):
    """Notes which weights transformers' code uses, and what a CUDA graph could not capture."""

    def __init__(self) -> None:
        self.host_reads: list[str] = []
        self.inspected: set[nn.Module] = set()  # the owners of weights that were used in any way
        self.read: set[nn.Module] = set()  # and of those whose values were
        self.first_count = 0  # what `torch.arange(tokens)` starts from
        self._tokens = 0
        self._owners: dict[int, nn.Module] = {}
        self._on_host: dict[int, Tensor] = {}

    def watch(self, model: nn.Module, tokens: int) -> None:
        self._tokens = tokens
        for module in model.modules():
            self._owners |= {id(each): module for each in module.parameters(recurse=False)}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        result = func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        for owner in (self._owners[id(each)] for each in tensors if id(each) in self._owners):
            self.inspected.add(owner)
            if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
                self.read.add(owner)
        if name == "arange" and args == (self._tokens,):
            result += self.first_count

        # A tensor that was made with no device would be on the host, as would what comes of it.
        names_device = any(isinstance(each, torch.device) for each in leaves)
        on_host = [each for each in tensors if id(each) in self._on_host]
        if len(on_host) < len(tensors):
            involves_host = _waits_for_device(name, args) or any(each.ndim for each in on_host)
        else:
            involves_host = names_device and (bool(tensors) or name in _HOST_COPIES)
            if isinstance(result, Tensor) and not names_device:
                self._on_host[id(result)] = result
        if involves_host:
            self.host_reads.append(name.strip("_"))
        return result


def _waits_for_device(name: str, args: Sequence[Any]) -> bool:
    """Whether a GPU would have to finish its work, or copy from the host, in this call."""
    if name not in ("__getitem__", "__setitem__"):
        return name in _HOST_READS or (name == "where" and len(args) == 1)
    if isinstance(args[1], Tensor) and isinstance(args[-1], int | float):
        return False  # torch makes that a `masked_fill_`
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    return any(
        isinstance(index, list) or getattr(index, "dtype", None) is torch.bool for index in indices
    )


@contextmanager
def random_weights(root: nn.Module) -> Iterator[None]:
    """Gives modules on the meta device weights in float32 for a while, in almost no memory."""
    saved = [(module, dict(module._parameters)) for module in root.modules()]
    with torch.device("cpu"), torch.no_grad():
        try:
            for seed, (module, weights) in enumerate(saved):
                for name, weight in weights.items():
                    if weight is not None:
                        module._parameters[name] = nn.Parameter(_random_like(weight, seed), False)
            yield
        finally:
            for module, weights in saved:
                module._parameters.update(weights)


def noise(size: int, seed: int = 0) -> Tensor:
    """Returns normal random numbers, the same in every call."""
    return _noise()[0][seed % 1024 :][:size]


def is_close(actual: object, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Compares each row [tokens, ...] to within a fraction of its own largest element."""
    if not isinstance(actual, Tensor) or actual.numel() != expected.numel():
        return False
    rows = expected.reshape(len(expected), -1)
    errors = (actual.reshape(rows.shape) - rows).abs().amax(1)
    return bool((errors <= tolerance * rows.abs().amax(1)).all())


@cache
def _noise() -> tuple[Tensor, Tensor, Tensor]:
    """Returns normal numbers, and the same as the elements of a vector and of a matrix."""
    with torch.inference_mode(False):
        normal = torch.randn(_NOISE_SIZE, generator=torch.Generator().manual_seed(0), device="cpu")
        return normal, 1 + normal / 5, normal / 20


def _random_like(weight: Tensor, seed: int) -> Tensor:
    if not weight.is_floating_point():
        return torch.zeros(weight.shape, dtype=weight.dtype)
    numbers = _noise()[1 if weight.ndim < 2 else 2][seed % 1024 :]
    if weight.numel() <= len(numbers):
        return numbers[: weight.numel()].view(weight.shape)
    return numbers.as_strided(weight.shape, [1] * weight.ndim)  # its rows overlap


def _resize(x: Tensor, size: int) -> Tensor:
    """Repeats or folds the last dimension to `size`, so that every element still counts."""
    copies = ceil_div(size, x.shape[-1])
    folds = ceil_div(x.shape[-1] * copies, size)
    repeated = torch.cat([x] * copies, -1)
    padded = nn.functional.pad(repeated, (0, folds * size - repeated.shape[-1]))
    return padded.reshape(*x.shape[:-1], folds, size).sum(-2) / sqrt(folds)
