"""Tracks whether a model is reasoning, and ends the reasoning when its budget is spent."""

from collections.abc import Sequence
from copy import copy
from enum import Enum, auto

from baton.core.request import ReasoningConfig, SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Edit, TokenMask


class ReasoningPhase(Enum):
    """Where a model's output is, relative to its reasoning tags."""

    UNDECIDED = auto()  # the answer so far could be the beginning of the start tag
    REASONING = auto()
    ANSWERING = auto()


class ReasoningTracker:
    """Finds the tags that open and close a model's reasoning, in the tokens that it generates.

    It reads bytes and not ids, since a tag is one token to some models and several to others.
    """

    def __init__(self, config: ReasoningConfig | None, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._text = b""
        self.phase = ReasoningPhase.ANSWERING
        if config:
            self._start, self._end = config.start.encode(), config.end.encode()
            self.phase = ReasoningPhase.REASONING if config.is_open else ReasoningPhase.UNDECIDED

    def accept_token(self, token_id: int) -> None:
        if self.phase is ReasoningPhase.ANSWERING:
            return
        self._text += self._compiler.token_bytes(token_id)
        if self.phase is ReasoningPhase.UNDECIDED:
            self._text = self._text.lstrip()
            if self._text.startswith(self._start):
                self.phase, self._text = (
                    ReasoningPhase.REASONING,
                    self._text.removeprefix(self._start),
                )
            elif not self._start.startswith(self._text):
                self.phase = ReasoningPhase.ANSWERING
        if self.phase is ReasoningPhase.REASONING:
            if self._end in self._text:
                self.phase = ReasoningPhase.ANSWERING
            self._text = self._text[-len(self._end) :]

    def next_tag_token(self) -> int:
        """Returns the token that begins or continues the tag which would end this phase."""
        tag = self._start if self.phase is ReasoningPhase.UNDECIDED else self._end
        written = max(size for size in range(len(tag)) if self._text.endswith(tag[:size]))
        return self._compiler.first_token(tag[written:])


class ReasoningBudget(LogitsProcessor):
    """Forces the end tag once the model has reasoned for its budget of tokens."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.reasoning is not None and params.reasoning.max_tokens is not None

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], compiler: GrammarCompiler
    ) -> None:
        assert params.reasoning
        self._compiler = compiler
        self._tracker = ReasoningTracker(params.reasoning, compiler)
        self._remaining = params.reasoning.max_tokens or 0

    def accept_token(self, token_id: int) -> None:
        self._tracker = copy(self._tracker)  # `draft_edits` feeds a shallow copy of this processor
        self._tracker.accept_token(token_id)
        self._remaining -= 1

    def next_edit(self) -> Edit | None:
        if self._remaining > 0 or self._tracker.phase is not ReasoningPhase.REASONING:
            return None
        return TokenMask(self._compiler.single_token_bits(self._tracker.next_tag_token()))
