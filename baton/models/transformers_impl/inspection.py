"""Finds out, from dry runs, whether Baton can run a model and what its attention layers are.

A step puts tokens of many sequences into one row. That is right only if a token's result depends
on its id, its position and its attention outputs, and on nothing else in the row.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from baton.layers.attention import AttentionSpec
from baton.layers.logits import LogitScaler
from baton.models.transformers_impl.dry_run import DryRun, is_close
from baton.models.transformers_impl.interface import (
    ATTENTION,
    MASKED_ATTENTION,
    AttentionCall,
    DescribedMask,
    use_attention,
)
from baton.models.transformers_impl.refusal import UnsupportedModelError

_TOKENS = 5
_ROUNDING = 1e-3  # between two dry runs, whose matrix products have different shapes
_SCORES_OPTIONS = "scaling", "softcap"
# The arguments of the attention function that Baton implements, or that change no result. The
# mask says what `sliding_window` and `is_causal` do.
_KNOWN_OPTIONS = {*_SCORES_OPTIONS, "s_aux", "sliding_window", "is_causal", "position_ids"}
_KNOWN_OPTIONS |= {"use_cache", "return_dict", "logits_to_keep", "cache_position"}
_HARMLESS_STATE = {"rope_deltas"}  # vision models set and read it only without `position_ids`


class Inspection(NamedTuple):
    """What the dry runs showed."""

    specs: list[AttentionSpec]  # of each call to the attention function, in order
    logit_scaler: LogitScaler
    sample: DryRun  # of a few tokens, at positions from the first to the last
    positions: Tensor  # of those tokens
    used: set[nn.Module]  # the modules that any run called, or whose weights it looked at


def inspect(model: nn.Module, vocab_size: int, max_len: int, max_positions: int) -> Inspection:
    """Raises `UnsupportedModelError` unless steps would give transformers' results."""
    token_ids = torch.arange(1, _TOKENS + 1) * (vocab_size // (2 * _TOKENS + 1))
    state = _tensor_attributes(model)
    use_attention(model, MASKED_ATTENTION)
    plain = DryRun().record(model, token_ids, None).without_values()  # transformers numbers them
    specs = _attention_specs(plain.attention_calls, max_len, max_positions)
    if plain.hidden is None or len(plain.hidden) != _TOKENS:
        raise UnsupportedModelError("its logits do not come from one call to its LM head")

    use_attention(model, ATTENTION)
    positions = torch.tensor([0, 1, max_len // 7, max_len // 2, max_len]).clamp(max=max_len - 1)
    numbered = DryRun().record(model, token_ids, torch.arange(_TOKENS)).without_values()
    sample = DryRun().record(model, token_ids, positions)
    alone = DryRun(logits=(logits := _test_logits(vocab_size)))
    alone.torch_calls.first_count = max_len - 1  # a count may matter only late in a sequence
    alone.record(model, token_ids[-2:-1], positions[-2:-1])
    runs = numbered, sample, alone
    if reads := [name for run in runs for name in run.torch_calls.host_reads]:
        raise UnsupportedModelError(
            f"its forward pass moves data between the device and the host (in {reads[0]}), which "
            "a CUDA graph cannot do"
        )
    if any(call.mask is not None for call in sample.attention_calls):
        raise UnsupportedModelError("it builds a mask or a bias of its own for attention")
    if any(_scores_options(run) != _scores_options(plain) for run in runs):
        raise UnsupportedModelError("its attention's scale or soft cap depends on the tokens")
    if not _agree(numbered, plain, slice(None)):
        raise UnsupportedModelError("it does not number a sequence's positions from 0")
    if not _agree(alone, sample, slice(-2, -1)):
        raise UnsupportedModelError(
            "a token's result depends on its place in the batch or on its neighbours there, as "
            "with recurrent layers, convolutions, or code that ignores position_ids"
        )
    for name, (tensor, version) in _tensor_attributes(model).items():
        if name not in state or state[name][0] is not tensor or state[name][1] != version:
            raise UnsupportedModelError(f"it keeps {name} from one forward pass to the next")
    used = {
        module for run in runs for module in (*run.calls, *run.inputs, *run.torch_calls.inspected)
    }
    return Inspection(specs, _fit_transform(logits, alone.output.logits), sample, positions, used)


def _tensor_attributes(model: nn.Module) -> dict[str, tuple[Tensor, int]]:
    """Returns the modules' tensors other than weights, and how often each was written in place."""
    return {
        f"{path}.{name}".lstrip("."): (value, 0 if value.is_inference() else value._version)
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, Tensor) and name not in _HARMLESS_STATE
    }


def _scores_options(run: DryRun) -> list[object]:
    return [call.options.get(name) for call in run.attention_calls for name in _SCORES_OPTIONS]


def _attention_specs(
    calls: list[AttentionCall], max_len: int, max_positions: int
) -> list[AttentionSpec]:
    if not calls:
        raise UnsupportedModelError("its layers do not use transformers' attention interface")
    specs: list[AttentionSpec] = []
    windows: dict[int, int | None] = {}  # by mask
    for call in calls:
        _check_arguments(call)
        assert isinstance(call.mask, DescribedMask)
        if id(call.mask) not in windows:
            windows[id(call.mask)] = _window(call.mask, max_len, max_positions)
        (_, heads, _, head_dim), (_, kv_heads, _, value_dim) = call.query.shape, call.value.shape
        scale = call.options.get("scaling")
        spec = AttentionSpec(
            heads,
            kv_heads,
            head_dim,
            value_dim=None if value_dim == head_dim else value_dim,
            window=windows[id(call.mask)],
            scale=None if scale in (None, head_dim**-0.5) else float(scale),
            softcap=call.options.get("softcap") or None,
            has_sinks=call.options.get("s_aux") is not None,
        )
        try:
            spec.check()
        except ValueError as error:
            raise UnsupportedModelError(str(error)) from error
        sources = (
            index
            for index, (earlier, its_spec) in enumerate(zip(calls, specs, strict=False))
            if earlier.key is call.key and earlier.value is call.value and its_spec == spec
        )
        specs.append(spec._replace(kv_source=next(sources, None)))
    return specs


def _check_arguments(call: AttentionCall) -> None:
    for name, value in call.options.items():
        if name not in _KNOWN_OPTIONS and (isinstance(value, Tensor) or value):
            raise UnsupportedModelError(f"its attention takes {name}, which Baton's does not")
        if name in _SCORES_OPTIONS and isinstance(value, Tensor):
            raise UnsupportedModelError(f"its attention's {name} is a tensor, and not a constant")
    if not isinstance(call.mask, DescribedMask):
        raise UnsupportedModelError(
            "its attention is not causal"
            if call.mask is None
            else "it builds a mask or a bias of its own for attention"
        )
    if {(len(each), each.shape[2]) for each in (call.query, call.key, call.value)} != {
        (1, _TOKENS)
    }:
        raise UnsupportedModelError("its attention does not have one query and key for each token")


def _window(mask: DescribedMask, max_len: int, max_positions: int) -> int | None:
    """Returns the mask's window, if it has one. Raises unless it is causal, with no other rule."""
    for length in max_positions, max_len:  # chunks that are no shorter than a sequence do nothing
        length = max(length, 2)
        queries, keys = torch.tensor([[0], [length - 2], [length - 1]]), torch.arange(length)
        first = torch.zeros((), dtype=torch.long)
        try:
            seen = mask.rule(first, first, queries, keys[None]).expand(len(queries), length)
        except IndexError as error:  # the rule looks at the tokens of the dry run
            raise UnsupportedModelError("its attention mask depends on the tokens") from error
        window = int(seen[-1].sum())
        if torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            return window if window < length else None
        if seen[keys > queries].any():
            raise UnsupportedModelError("its attention is not causal")
    if size := mask.chunk_size:
        raise UnsupportedModelError(
            f"it attends within chunks of {size:,} tokens; pass --max-model-len {size}"
        )
    raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")


def _agree(part: DryRun, whole: DryRun, tokens: slice) -> bool:
    """Whether the tokens of one run gave attention and the head what they did in the other."""
    ours, theirs = (
        [*(each for call in run.attention_calls for each in call.by_token), run.hidden]
        for run in (part, whole)
    )
    return len(ours) == len(theirs) and all(
        expected is not None and is_close(actual, expected[tokens], _ROUNDING)
        for actual, expected in zip(ours, theirs, strict=True)
    )


def _test_logits(vocab_size: int) -> Tensor:
    """The first two show a scale and a cap. [1, 1, vocab_size]"""
    logits = torch.linspace(-100, 100, vocab_size)
    logits[:2] = torch.tensor([2**-20, 2**60])
    return logits[None, None]


def _fit_transform(given: Tensor, returned: Tensor) -> LogitScaler:
    small, large = returned.flatten()[:2].tolist()
    transform = LogitScaler(small * 2**20, large if large < 2**30 else None)
    if returned.shape != given.shape or not torch.allclose(
        returned, transform.forward(given[0].clone()), atol=1e-4
    ):
        raise UnsupportedModelError("it changes its logits by more than a scale and a soft cap")
    return transform
