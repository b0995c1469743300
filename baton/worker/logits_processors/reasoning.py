"""Follows an answer through its thinking, and ends that when its budget is spent."""

from collections.abc import Sequence
from enum import Enum, auto

from baton.core.request import ReasoningConfig, SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Edit, TokenMask


class Phase(Enum):
    UNDECIDED = auto()  # the answer so far could be the beginning of the start tag
    THINKING = auto()
    ANSWERING = auto()


class ReasoningTracker:
    """It reads bytes, not ids: a tag is one token to some models and several to others."""

    def __init__(self, thinking: ReasoningConfig | None, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._text = b""
        self.phase = Phase.ANSWERING
        if thinking:
            self._start, self._end = thinking.start.encode(), thinking.end.encode()
            self.phase = Phase.THINKING if thinking.is_open else Phase.UNDECIDED

    def accept_token(self, token_id: int) -> None:
        if self.phase is Phase.ANSWERING:
            return
        self._text += self._compiler.token_bytes(token_id)
        if self.phase is Phase.UNDECIDED:
            self._text = self._text.lstrip()
            if self._text.startswith(self._start):
                self.phase, self._text = Phase.THINKING, self._text.removeprefix(self._start)
            elif not self._start.startswith(self._text):
                self.phase = Phase.ANSWERING
        if self.phase is Phase.THINKING:
            if self._end in self._text:
                self.phase = Phase.ANSWERING
            self._text = self._text[-len(self._end) :]

    def next_tag_token(self) -> int:
        """The token that begins, or goes on with, the tag which would end this phase."""
        tag = self._start if self.phase is Phase.UNDECIDED else self._end
        written = max(size for size in range(len(tag)) if self._text.endswith(tag[:size]))
        return self._compiler.first_token(tag[written:])


class ReasoningBudget(LogitsProcessor):
    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.reasoning is not None and params.reasoning.max_tokens is not None

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], compiler: GrammarCompiler
    ) -> None:
        assert params.reasoning
        self._compiler = compiler
        self._thought = ReasoningTracker(params.reasoning, compiler)
        self._left = params.reasoning.max_tokens or 0

    def accept_token(self, token_id: int) -> None:
        self._thought.accept_token(token_id)
        self._left -= 1

    def next_edit(self) -> Edit | None:
        if self._left > 0 or self._thought.phase is not Phase.THINKING:
            return None
        return TokenMask(self._compiler.only(self._thought.next_tag_token()))
