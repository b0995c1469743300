"""What a finished step can mean for a sequence. The scheduler hands these to the roles."""

from typing import NamedTuple

from baton.core.messages import FailureCause
from baton.core.request import FinishReason, PromptOutput, Token
from baton.engine.sequence import Sequence


class SampledToken(NamedTuple):
    """A sequence has gained a token."""

    sequence: Sequence
    token: Token
    position: int  # in the answer
    finish_reason: FinishReason | None

    @classmethod
    def append(cls, sequence: Sequence, token: Token) -> "SampledToken":
        """Appends the token to the sequence, and returns that as an outcome."""
        position = len(sequence.token_ids) - sequence.request.prompt_len
        return cls(sequence, token, position, sequence.append(token.id))


class FirstTokens(NamedTuple):
    """A prompt is computed, and each of its choices has a first token.

    Only a sequence that is `prefill_only` or has forks ends so. Its role must fork or release it
    before the next step is scheduled.
    """

    sequence: Sequence
    tokens: tuple[Token, ...]


class PromptOutputReady(NamedTuple):
    """A step has produced log-probabilities for a chunk of a prompt, or the prompt's embedding."""

    sequence: Sequence
    output: PromptOutput


class SequenceFailed(NamedTuple):
    """A sequence has ended with an error, and has been released."""

    sequence: Sequence
    reason: str
    is_permanent: bool = True  # the request would fail on any node
    is_non_finite: bool = False  # the model computed NaN or infinity

    @property
    def cause(self) -> FailureCause | None:
        """What is at fault, or None if another attempt may succeed."""
        if not self.is_permanent:
            return None
        return FailureCause.MODEL if self.is_non_finite else FailureCause.REQUEST


SequenceOutcome = SampledToken | FirstTokens | PromptOutputReady | SequenceFailed
