"""The logits processor of structured output."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import partial

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler, GrammarError
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Bias, Edit, TokenMask
from baton.worker.logits_processors.reasoning import ReasoningPhase, ReasoningTracker


class GrammarConstraint(LogitsProcessor):
    """Allows only the tokens that keep the answer within the request's grammar.

    The grammar applies after the model's reasoning. Until it is clear whether the model reasons
    first, both the reasoning's start tag and the grammar's first tokens are allowed.
    """

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.grammar is not None

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], compiler: GrammarCompiler
    ) -> None:
        assert params.grammar is not None
        self._compiler = compiler
        self._new_matcher = partial(compiler.new_matcher, params.grammar)
        self._matcher = self._new_matcher()
        self._reasoning = ReasoningTracker(params.reasoning, compiler)
        self._ban_eos = Bias.ban(compiler.eos_token_ids)

    def accept_token(self, token_id: int) -> None:
        before = self._reasoning.phase
        self._reasoning.accept_token(token_id)
        if before is ReasoningPhase.REASONING:
            return
        if self._reasoning.phase is ReasoningPhase.REASONING:
            self._matcher = self._new_matcher()
        else:
            self._matcher.accept_token(token_id)

    def next_edit(self) -> Edit:
        phase = self._reasoning.phase
        if phase is ReasoningPhase.REASONING:
            return self._ban_eos
        mask = self._matcher.next_mask()
        if phase is ReasoningPhase.ANSWERING:
            return TokenMask(self._compiler.allowed_bits(mask))
        # If the tokens so far are outside the grammar, they can only be part of the start tag.
        tag = self._compiler.single_token_bits(self._reasoning.next_tag_token())
        return TokenMask(tag | self._compiler.allowed_bits(mask) if mask.matches_so_far else tag)

    def expect_drafts(self, drafts: Sequence[int]) -> None:
        self._matcher.drafts = list(drafts)

    def draft_edits(self, drafts: Sequence[int]) -> list[Edit | None]:
        """Stops at a draft that the grammar rules out, or that ends a phase of the reasoning."""
        edits: list[Edit | None] = []
        if self._reasoning.phase is ReasoningPhase.ANSWERING:
            with suppress(GrammarError):  # it is reported if the answer does get there
                for mask in self._matcher.draft_masks():
                    edits.append(TokenMask(self._compiler.allowed_bits(mask)))
        elif self._reasoning.phase is ReasoningPhase.REASONING:
            ahead = copy(self._reasoning)
            for token_id in drafts:
                ahead.accept_token(token_id)
                if ahead.phase is not ReasoningPhase.REASONING:
                    break
                edits.append(self._ban_eos)
        return edits
