"""Structured output: only the tokens that keep the answer within a grammar."""

from collections.abc import Sequence
from functools import partial

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import Rule
from baton.worker.logits_processors.edits import Edit, Keep, Shift
from baton.worker.logits_processors.thinking import Phase, Thought


class Grammar(Rule):
    """Until it is clear whether the model thinks first, both ways stay open."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.grammar is not None

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], vocabulary: GrammarCompiler
    ) -> None:
        assert params.grammar is not None
        self._vocabulary = vocabulary
        self._new_matcher = partial(vocabulary.matchers.new, params.grammar)
        self._matcher = self._new_matcher()
        self._thought = Thought(params.reasoning, vocabulary)
        self._no_ending = Shift.ban(vocabulary.end_ids)

    def push(self, token_id: int) -> None:
        before = self._thought.phase
        self._thought.push(token_id)
        if before is Phase.THINKING:
            return
        if self._thought.phase is Phase.THINKING:
            self._matcher = self._new_matcher()
        else:
            self._matcher.push(token_id)

    def edit(self) -> Edit:
        phase = self._thought.phase
        if phase is Phase.THINKING:
            return self._no_ending
        mask = self._matcher.next_mask()
        if phase is Phase.ANSWERING:
            return Keep(self._vocabulary.allowed(mask))
        # Where the tokens so far do not fit, only the start tag can explain them.
        tag = self._vocabulary.only(self._thought.next_tag_token())
        return Keep(tag | self._vocabulary.allowed(mask) if mask.fits else tag)
