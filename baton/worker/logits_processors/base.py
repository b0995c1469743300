"""The interface of a logits processor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.edits import Edit


class LogitsProcessor(ABC):
    """Follows one sequence, and describes how to edit the logits of its next token.

    Its state depends only on the sequence's tokens, so any node can take over at any point. It does
    not touch the logits itself: the edits of all sequences are applied in batches.
    """

    @staticmethod
    @abstractmethod
    def applies(params: SamplingParams) -> bool:
        """Whether a request with these parameters needs this processor."""

    @abstractmethod
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], compiler: GrammarCompiler
    ) -> None: ...

    def accept_token(self, token_id: int) -> None:
        """Takes the next token of the answer."""
        return

    @abstractmethod
    def next_edit(self) -> Edit | None:
        """Returns the edit to the logits of the next token, if there is one."""

    def expect_drafts(self, drafts: Sequence[int]) -> None:
        """Is told the step's drafts before the grammars' masks are computed."""
        return

    def draft_edits(self, drafts: Sequence[int]) -> list[Edit | None]:
        """Returns the edit after each draft, and leaves the processor's state as it is.

        It may stop early, and the drafts that have no edit are then rejected. This default feeds a
        shallow copy, so it does not suit an `accept_token` that changes a member in place.
        """
        ahead, edits = copy(self), []
        for token_id in drafts:
            ahead.accept_token(token_id)
            edits.append(ahead.next_edit())
        return edits
