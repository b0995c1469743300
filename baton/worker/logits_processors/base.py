"""The seam at which a logits rule plugs into the sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.edits import Edit


class Rule(ABC):
    """Follows one sequence. It knows only its tokens, so any node can take over at any point."""

    @staticmethod
    @abstractmethod
    def applies(params: SamplingParams) -> bool: ...

    @abstractmethod
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], vocabulary: GrammarCompiler
    ) -> None: ...

    def push(self, token_id: int) -> None:
        """Hears each token of the answer."""
        return

    @abstractmethod
    def edit(self) -> Edit | None:
        """For the next token."""
