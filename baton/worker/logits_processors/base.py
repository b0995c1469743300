"""The interface of a logits processor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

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
        """Takes the next token of the answer.

        A processor that overrides this must be covered by `SamplingParams.depends_on_answer`.
        """
        return

    @abstractmethod
    def next_edit(self) -> Edit | None:
        """Returns the edit to the logits of the next token, if there is one."""
