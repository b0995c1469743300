"""A second look at the spans that want more than the one plain token that every span gets.

That token is drawn inside the step's graph. Rules, log-probabilities and further choices come
after it, and cost nothing in a step that has none.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.core.request import Request
from baton.engine.step import Span, Step
from baton.kernels.metadata import NO_TOKEN, SamplingMetadata
from baton.kernels.sampling import sample
from baton.worker.device_copy import upload
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.input_batch import choice_seed, noise_keys
from baton.worker.logits_processors.pipeline import SequenceRules, StepEdits, has_rules
from baton.worker.logprobs import Scores, as_sampled


class Picks(NamedTuple):
    """Tokens on their way to the host. A span that is named several times gets them in order."""

    spans: Sequence[int]
    token_ids: Tensor
    scores: Scores | None


class _Draw(NamedTuple):
    request: Request
    choice: int
    position: int


class Plan(NamedTuple):
    spans: dict[int, Span]  # by their places in the step
    edits: Future[StepEdits]  # by places in `spans`


class Sampler:
    def __init__(self, vocabulary: GrammarCompiler) -> None:
        self._vocabulary = vocabulary
        self._requests: dict[int, Request] = {}  # by row, of those that want a second look
        self._rules: dict[int, SequenceRules] = {}
        self._beside = ThreadPoolExecutor(1, "rules")

    def plan(self, step: Step, last_token: Callable[[int], int]) -> Plan | None:
        """Sets the rules to work, before the model. `last_token` waits for a row's token."""
        for row, request in step.new_sequences:
            self._join(row, request)
        if not self._requests:
            return None
        ours = {index: span for index, span in enumerate(step.spans) if span.row in self._requests}
        spans = {index: span for index, span in ours.items() if span.samples}
        # No rule that listens is among those of a sequence with drafts.
        heard = [
            (s, self._rules[s.row])
            for s in ours.values()
            if s.row in self._rules and not s.is_draft
        ]
        asked = {
            i: self._rules[s.row] for i, s in enumerate(spans.values()) if s.row in self._rules
        }

        def gather() -> StepEdits:
            void = {s.row for s, rules in heard if rules.is_deferred and s.start >= rules.known}
            for span, rules in heard:
                if span.row not in void:
                    token_ids = span.token_ids or [last_token(span.row)]
                    rules.extend(token_ids[rules.known - span.start :])
            places = {place for place, span in enumerate(spans.values()) if span.row in void}
            return StepEdits.gather(asked, self._vocabulary, places)

        edits = self._beside.submit(gather)
        return Plan(spans, edits) if spans else None

    def finish(
        self, plan: Plan, logits: Tensor, token_ids: Tensor
    ) -> tuple[list[Picks], dict[int, str], frozenset[int]]:
        """Corrects `token_ids` in place. Returns the picks, the failed spans and the deferred."""
        spans = list(plan.spans)
        at = upload(np.array(spans), logits.device)
        raw = edited = logits[at].float()
        draws = [
            _Draw(request := self._requests[span.row], request.choices[0], span.start + span.size)
            for span in plan.spans.values()
        ]
        if edits := plan.edits.result():
            edits.apply(edited := raw.clone())
            plain, redrawn = token_ids[at], sample(edited, _batch(draws, logits.device))
            token_ids[at] = plain.where(plain == NO_TOKEN, redrawn)  # a mask can hide a NaN
        picks = [_picks(spans, draws, raw, edited, token_ids[at])]

        for place, first in enumerate(draws):
            if others := [first._replace(choice=choice) for choice in first.request.choices[1:]]:
                same_raw, same_edited = (x[place].repeat(len(others), 1) for x in (raw, edited))
                more = sample(same_edited, _batch(others, logits.device))
                picks.append(
                    _picks([spans[place]] * len(others), others, same_raw, same_edited, more)
                )
        failures = {spans[place]: reason for place, reason in edits.failures.items()}
        return picks, failures, frozenset(spans[place] for place in edits.deferred)

    def _join(self, row: int, request: Request) -> None:
        self._requests.pop(row, None)
        self._rules.pop(row, None)
        if has_rules(request.params):
            self._rules[row] = SequenceRules(request, self._vocabulary)
        if row in self._rules or request.params.top_logprobs is not None or request.choices[1:]:
            self._requests[row] = request


def _batch(draws: list[_Draw], device: torch.device) -> SamplingMetadata:
    params = [draw.request.params for draw in draws]
    seeds = np.array([choice_seed(d.request.params.seed, d.choice) for d in draws], np.uint64)
    arrays = (
        np.array([each.temperature for each in params], np.float32),
        np.array([each.top_p for each in params], np.float32),
        np.array([each.top_k for each in params], np.int32),
        noise_keys(seeds, np.array([draw.position for draw in draws], np.int32)),
    )
    return SamplingMetadata(*(upload(array, device) for array in arrays))


def _picks(
    spans: list[int], draws: list[_Draw], raw: Tensor, edited: Tensor, token_ids: Tensor
) -> Picks:
    params, scores = [draw.request.params for draw in draws], None
    if any(each.top_logprobs is not None for each in params):
        if any(processed := [each.processed_logprobs for each in params]):
            is_processed = upload(np.array(processed), raw.device)[:, None]
            raw = as_sampled(edited, _batch(draws, raw.device)).where(is_processed, raw)
        scores = Scores(raw, token_ids.clamp(min=0), [each.top_logprobs for each in params])
    return Picks(spans, token_ids.to("cpu", non_blocking=True), scores)
