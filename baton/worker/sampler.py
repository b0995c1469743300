"""Samples for the sequences that need logits processors, log-probabilities or several choices.

Every span gets one plain token inside the step's graph. The work here follows that graph, and costs
nothing in a step that has no such sequence.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.core.request import Request, Token
from baton.engine.step import Span, Step, StepResult
from baton.kernels.metadata import NO_TOKEN, SamplingMetadata
from baton.kernels.sampling import sample
from baton.worker.device_copy import to_device
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.pipeline import ProcessorPipeline, StepEdits
from baton.worker.logits_processors.registry import needs_processors
from baton.worker.logprobs import LogprobsTensors, apply_temperature_and_filters
from baton.worker.noise import choice_seed, noise_keys
from baton.worker.pending_result import PendingOutput


class SamplingPlan(NamedTuple):
    """The spans of a step that the sampler works on, and the edits to their logits."""

    spans: dict[int, Span]  # by their index in the step
    edits: Future[StepEdits]  # by position in `spans`


class SamplerOutput(NamedTuple):
    """Sampled tokens on their way to the host. A span that is listed n times gets n tokens."""

    span_indices: Sequence[int]
    token_ids: Tensor
    logprobs: LogprobsTensors | None


class _Draw(NamedTuple):
    """One token to sample."""

    request: Request
    choice: int
    position: int


class Sampler:
    """Applies logits processors and samples again, and computes log-probabilities.

    The processors work out their edits on a thread of their own, while the model runs.
    """

    def __init__(self, grammar_compiler: GrammarCompiler) -> None:
        self._grammar_compiler = grammar_compiler
        self._requests: dict[int, Request] = {}  # by row, of those that need more than one token id
        self._pipelines: dict[int, ProcessorPipeline] = {}  # by row
        self._executor = ThreadPoolExecutor(1, "logits-processors")

    def prepare(self, request: Request) -> None:
        """Compiles the request's grammar, if it has one. Any thread may call it."""
        if request.params.grammar is not None:
            self._grammar_compiler.prepare(request.params.grammar)

    def add_row(self, row: int, request: Request) -> None:
        self._requests.pop(row, None)
        self._pipelines.pop(row, None)
        if needs_processors(request.params):
            self._pipelines[row] = ProcessorPipeline(request, self._grammar_compiler)
        if row in self._pipelines or request.params.top_logprobs is not None or request.choices[1:]:
            self._requests[row] = request

    def begin(self, step: Step, last_token: Callable[[int], int]) -> SamplingPlan | None:
        """Starts the processors, before the model runs. Returns None if `finish` is not needed.

        `last_token` waits for the token that the previous step sampled in a row.
        """
        if not self._requests:
            return None
        pipelines = self._pipelines
        spans = {i: s for i, s in enumerate(step.spans) if s.samples and s.row in self._requests}
        # Only sequences whose processors are stateless get drafts, so no processor needs one.
        fed = [(s, pipelines[s.row]) for s in step.spans if s.row in pipelines and not s.is_draft]
        edited = {i: pipelines[s.row] for i, s in enumerate(spans.values()) if s.row in pipelines}

        def gather_edits() -> StepEdits:
            stale = {span.row for span, pipeline in fed if pipeline.follows_deferred(span.start)}
            for span, pipeline in fed:
                if span.row not in stale:
                    pipeline.add_tokens(span.start, span.token_ids or [last_token(span.row)])
            skipped = {i for i, span in enumerate(spans.values()) if span.row in stale}
            return StepEdits(edited, skipped, self._grammar_compiler)

        edits = self._executor.submit(gather_edits)
        return SamplingPlan(spans, edits) if spans else None

    def finish(self, plan: SamplingPlan, logits: Tensor, token_ids: Tensor) -> PendingOutput:
        """Replaces, in place, those of the plain `token_ids` whose logits a processor edits."""
        span_indices, device = list(plan.spans), logits.device
        indices = to_device(np.array(span_indices), device)
        raw = processed = logits[indices].float()
        draws = [
            _Draw(request := self._requests[span.row], request.choices[0], span.start + span.size)
            for span in plan.spans.values()
        ]
        if edits := plan.edits.result():
            edits.apply(processed := raw.clone())
            plain, resampled = token_ids[indices], sample(processed, _metadata(draws, device))
            token_ids[indices] = plain.where(plain == NO_TOKEN, resampled)  # a mask can hide a NaN
        outputs = [_output(span_indices, draws, raw, processed, token_ids[indices])]

        # The other choices of a prompt sample their first tokens from the same logits.
        for index, first in enumerate(draws):
            if others := [first._replace(choice=choice) for choice in first.request.choices[1:]]:
                raws, processeds = (x[index].repeat(len(others), 1) for x in (raw, processed))
                sampled = sample(processeds, _metadata(others, device))
                same_span = [span_indices[index]] * len(others)
                outputs.append(_output(same_span, others, raws, processeds, sampled))
        failures = {span_indices[index]: reason for index, reason in edits.failures.items()}
        deferred = frozenset(span_indices[index] for index in edits.deferred)
        return partial(_add_outputs, outputs, failures, deferred)


def _metadata(draws: list[_Draw], device: torch.device) -> SamplingMetadata:
    params = [draw.request.params for draw in draws]
    seeds = np.array([choice_seed(d.request.params.seed, d.choice) for d in draws], np.uint64)
    arrays = (
        np.array([each.temperature for each in params], np.float32),
        np.array([each.top_p for each in params], np.float32),
        np.array([each.top_k for each in params], np.int32),
        noise_keys(seeds, np.array([draw.position for draw in draws], np.int32)),
    )
    return SamplingMetadata(*(to_device(array, device) for array in arrays))


def _output(
    span_indices: list[int], draws: list[_Draw], raw: Tensor, processed: Tensor, token_ids: Tensor
) -> SamplerOutput:
    """Queues the copy of the tokens to the host, with the log-probabilities that were asked for."""
    params, logprobs = [draw.request.params for draw in draws], None
    if any(each.top_logprobs is not None for each in params):
        logits = raw
        if any(wants_processed := [each.processed_logprobs for each in params]):
            final = apply_temperature_and_filters(processed, _metadata(draws, raw.device))
            logits = final.where(to_device(np.array(wants_processed), raw.device)[:, None], raw)
        num_top = [each.top_logprobs for each in params]
        logprobs = LogprobsTensors(logits, token_ids.clamp(min=0), num_top)
    return SamplerOutput(span_indices, token_ids.to("cpu", non_blocking=True), logprobs)


def _add_outputs(
    outputs: list[SamplerOutput],
    failures: dict[int, str],
    deferred: frozenset[int],
    result: StepResult,
) -> StepResult:
    """Puts the sampler's tokens in the place of the plain ones."""
    tokens = result.tokens
    for index in outputs[0].span_indices:
        tokens[index] = ()
    for span_indices, token_ids, tensors in outputs:
        logprobs = tensors.to_list() if tensors else [None] * len(span_indices)
        for index, token in zip(
            span_indices, map(Token, token_ids.tolist(), logprobs), strict=True
        ):
            tokens[index] += (token,)
    for index in deferred:
        tokens[index] = ()
    return result._replace(failures=failures, deferred=deferred)
