"""The base of the speculative methods that compute their drafts on the device."""

from abc import abstractmethod
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.engine.step import Step, StepResult
from baton.worker.device_copy import to_device
from baton.worker.extensions.base import RunnerExtension
from baton.worker.input_buffers import StepInputs
from baton.worker.pending_result import PendingOutput


class DraftTokens(NamedTuple):
    """The tokens that a proposer supplies for a step's draft spans."""

    span_indices: list[int]
    token_ids: Tensor

    def add_to(self, result: StepResult) -> StepResult:
        drafts = dict(zip(self.span_indices, self.token_ids.tolist(), strict=True))
        return result._replace(draft_tokens=drafts)


class Proposer(RunnerExtension):
    """Fills in the draft tokens of a step before the model runs, and reports them in its result."""

    _proposed: DraftTokens | None = None  # on the host

    @abstractmethod
    def propose(self, step: Step) -> DraftTokens | None:
        """Returns a token for each span that `needs_proposal`. It must not wait for the device."""

    def prepare_inputs(self, step: Step, inputs: StepInputs) -> None:
        if drafts := self.propose(step):
            indices, token_ids = drafts
            offsets = np.array([0, *accumulate(span.size for span in step.spans)])
            places = to_device(offsets[indices], token_ids.device)
            inputs.token_ids.index_copy_(0, places, token_ids)
            self._proposed = DraftTokens(indices, token_ids.to("cpu", non_blocking=True))

    def take_output(self) -> PendingOutput | None:
        proposed, self._proposed = self._proposed, None
        return proposed.add_to if proposed else None
