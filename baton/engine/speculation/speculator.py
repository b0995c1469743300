"""Adds draft tokens to steps, and verifies them against what the model sampled."""

from baton.core.engine_stats import EngineStats
from baton.core.speculation import SpeculativeConfig
from baton.engine.chunk_policy import ScheduledSpans
from baton.engine.sequence import Sequence
from baton.engine.speculation.policy import SpeculationPolicy
from baton.engine.speculation.registry import DRAFTERS
from baton.engine.step import Span, Step, StepResult
from baton.kv_cache.manager import KVCacheManager


class Speculator:
    """Runs speculative decoding for the scheduler, with any `Drafter`.

    Each draft is a span of one token, which the step computes and samples from like any other.
    Sampling noise depends only on the position, so accepting a draft never changes the answer.
    """

    def __init__(
        self,
        config: SpeculativeConfig | None = None,
        memory_bound_tokens: int = 0,
        policy: SpeculationPolicy | None = None,
    ) -> None:
        """Without a `config`, it never drafts.

        Drafts fill a step up to `memory_bound_tokens`, which take little longer than one token.
        """
        self._drafter = DRAFTERS[config.method](config) if config else None
        self._max_drafts = config.num_speculative_tokens if config else 0
        self._memory_bound_tokens = memory_bound_tokens
        self._policy = policy or SpeculationPolicy()
        # Scheduling stops while this is set: the next positions depend on what is accepted.
        self.has_unverified_drafts = False
        self._accepted_in_step = 0
        self._drafted_tokens = self._accepted_tokens = 0

    def budget(self, step_tokens: int, max_spans: int) -> int:
        """Returns how many drafts may join a step of `step_tokens`. Call it once for each step."""
        if self._drafter and step_tokens and self._policy.should_draft():
            return min(self._memory_bound_tokens, max_spans) - step_tokens
        return 0

    def draft(self, sequence: Sequence, budget: int, kv_cache: KVCacheManager) -> ScheduledSpans:
        """Returns spans to follow the sequence's known tokens, and allocates blocks for them.

        It returns none if the blocks would take a preemption.
        """
        assert self._drafter
        known, pending = sequence.num_known_tokens, sequence.num_pending_tokens
        count = min(self._max_drafts, budget, sequence.max_len - known - 1)
        if count <= 0 or sequence.request.params.depends_on_answer:
            return []
        # The drafter has not seen the pending tokens, so its first guesses are at those.
        tokens = self._drafter.draft(sequence, pending + count)[pending:]
        if not (tokens and kv_cache.extend(sequence, known + len(tokens))):
            return []
        self.has_unverified_drafts = True
        row = sequence.rows[0]
        return [(sequence, _draft_span(row, *pair)) for pair in enumerate(tokens, known)]

    def verify(self, sequence: Sequence, draft: Span, result: StepResult, index: int) -> bool:
        """Accepts the draft at `index` if it and those before it equal the sampled tokens.

        An accepted draft counts as computed, and the token that was sampled from it as pending.
        """
        token_id = result.draft_tokens.get(index) if draft.needs_proposal else draft.token_ids[0]
        if sequence.num_computed_tokens != draft.start or sequence.token_ids[-1] != token_id:
            return False
        sequence.num_computed_tokens += 1
        sequence.num_pending_tokens += 1
        self._accepted_in_step += 1
        return True

    def observe(self, step: Step) -> None:
        """Ends a step whose drafts, if it had any, have all been verified."""
        if self.has_unverified_drafts and (drafted := sum(span.is_draft for span in step.spans)):
            assert self._drafter
            accepted, self._accepted_in_step = self._accepted_in_step, 0
            self._policy.observe(self._drafter, len(step.spans) - drafted, drafted, accepted)
            self._drafted_tokens += drafted
            self._accepted_tokens += accepted
            self.has_unverified_drafts = False

    def add_stats(self, stats: EngineStats) -> None:
        stats.drafted_tokens, stats.accepted_tokens = self._drafted_tokens, self._accepted_tokens


def _draft_span(row: int, position: int, token_id: int | None) -> Span:
    token_ids = [] if token_id is None else [token_id]
    return Span(row, position, 1, token_ids, 0, [], samples=True, is_draft=True, continues_row=True)
