"""The interface of an output head."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from baton.core.request import PromptOutput, Request, SamplingParams
from baton.engine.step import Span
from baton.layers.context import ForwardContext
from baton.models.base import CausalLM

PendingPromptOutput = Callable[[], PromptOutput]  # to call once the step is done


class OutputHead(ABC):
    """Reads the final hidden states of one request's prompt, a span at a time."""

    @staticmethod
    @abstractmethod
    def applies(params: SamplingParams) -> bool:
        """Whether a request with these parameters asks for this head."""

    @abstractmethod
    def __init__(self, model: CausalLM, request: Request) -> None: ...

    @abstractmethod
    def forward(self, span: Span, hidden: Tensor, context: ForwardContext) -> PendingPromptOutput:
        """Queues the work on `hidden`, [span.size, hidden], and the copy to the host.

        `context` is for computing the logits of those rows.
        """
