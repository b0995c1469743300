"""What a finished step can mean for a sequence."""

from typing import NamedTuple

from baton.core.messages import FailureCause
from baton.core.request import FinishReason, PromptOutput, Token
from baton.engine.sequence import Sequence


class SampledToken(NamedTuple):
    sequence: Sequence
    token: Token
    position: int  # in the answer
    finish_reason: FinishReason | None

    @classmethod
    def append(cls, sequence: Sequence, token: Token) -> "SampledToken":
        """Appends the token."""
        position = len(sequence.token_ids) - sequence.prompt_len
        return cls(sequence, token, position, sequence.append(token.id))


class FirstTokens(NamedTuple):
    """The first token of each choice. The sequence's role has to fork or release it at once."""

    sequence: Sequence
    tokens: tuple[Token, ...]


class PromptOutputReady(NamedTuple):
    sequence: Sequence
    reading: PromptOutput


class SequenceFailed(NamedTuple):
    """The sequence has been released."""

    sequence: Sequence
    reason: str
    is_permanent: bool = True  # the request cannot be answered, on any node
    is_non_finite: bool = False  # the model computed NaN or infinity

    @property
    def cause(self) -> FailureCause | None:
        """None if another attempt may succeed."""
        if not self.is_permanent:
            return None
        return FailureCause.MODEL if self.is_non_finite else FailureCause.REQUEST


SequenceOutcome = SampledToken | FirstTokens | PromptOutputReady | SequenceFailed
