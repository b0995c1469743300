"""Runs made-up steps, so that no request waits for a kernel to compile or load."""

from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.engine.step import NewSequence, Span, Step
from baton.kernels.metadata import CUDNN_PREFILL_LENGTHS
from baton.worker.model_runner import ModelRunner


def dummy_step(layout: KVLayout, sizes: list[int]) -> Step:
    """Returns a step with a prompt of each size, which uses the sampler's costliest paths.

    All its spans write to block 0, so the pool must not be in use.
    """
    params = SamplingParams(
        max_tokens=1,
        temperature=1.0,
        top_logprobs=1,
        processed_logprobs=True,
        min_p=0.1,
        repetition_penalty=2.0,
        presence_penalty=1.0,
    )
    return Step(
        tuple(NewSequence(row, Request(pack([0] * n), n, params)) for row, n in enumerate(sizes)),
        tuple(
            Span(row, 0, size, [0] * size, 0, [0] * layout.blocks_for(size), samples=True)
            for row, size in enumerate(sizes)
        ),
    )


def _shared_prefix_step(layout: KVLayout, rows: int, length: int, size: int) -> Step:
    """Returns a step with `rows` spans of `size` tokens, all after one prefix in block 0."""
    request = Request(pack([0] * length), length, SamplingParams(max_tokens=1))
    blocks = [0] * layout.blocks_for(length)
    return Step(
        tuple(NewSequence(row, request) for row in range(rows)),
        tuple(Span(row, length - size, size, [0] * size, 0, blocks, True) for row in range(rows)),
    )


def warm_up(runner: ModelRunner, layout: KVLayout, limits: Limits) -> None:
    """Runs the widest decode step, prompts of each class of lengths, and shared prefixes."""
    longest = min(limits.max_num_batched_tokens, limits.max_model_len)
    widest = min(limits.max_num_batched_tokens, limits.max_num_seqs)
    lengths = {longest >> n for n in range(longest.bit_length())}
    lengths |= {length for length in CUDNN_PREFILL_LENGTHS if length <= longest}
    for sizes in ([1] * widest, *([length] for length in sorted(lengths, reverse=True))):
        runner.launch(dummy_step(layout, sizes)).result()
    for size in (1, 2) if runner.shares_prefixes and min(widest, longest) > 2 else ():
        runner.launch(_shared_prefix_step(layout, widest // size, longest, size)).result()
    runner.warm_up_extensions()
