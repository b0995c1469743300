"""Structured output: only the tokens that keep the answer within a grammar."""

from collections.abc import Sequence
from functools import partial

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Bias, Edit, TokenMask
from baton.worker.logits_processors.reasoning import Phase, ReasoningTracker


class GrammarConstraint(LogitsProcessor):
    """Until it is clear whether the model thinks first, both ways stay open."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.grammar is not None

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], compiler: GrammarCompiler
    ) -> None:
        assert params.grammar is not None
        self._compiler = compiler
        self._new_matcher = partial(compiler.matchers.new, params.grammar)
        self._matcher = self._new_matcher()
        self._thought = ReasoningTracker(params.reasoning, compiler)
        self._no_ending = Bias.ban(compiler.end_ids)

    def accept_token(self, token_id: int) -> None:
        before = self._thought.phase
        self._thought.accept_token(token_id)
        if before is Phase.THINKING:
            return
        if self._thought.phase is Phase.THINKING:
            self._matcher = self._new_matcher()
        else:
            self._matcher.push(token_id)

    def next_edit(self) -> Edit:
        phase = self._thought.phase
        if phase is Phase.THINKING:
            return self._no_ending
        mask = self._matcher.next_mask()
        if phase is Phase.ANSWERING:
            return TokenMask(self._compiler.allowed(mask))
        # Where the tokens so far do not fit, only the start tag can explain them.
        tag = self._compiler.only(self._thought.next_tag_token())
        return TokenMask(tag | self._compiler.allowed(mask) if mask.fits else tag)
