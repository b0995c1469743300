"""What a finished step can mean for a sequence."""

from typing import NamedTuple

from baton.core.messages import Blame
from baton.core.request import FinishReason, Reading, Token
from baton.engine.sequence import Sequence


class Sample(NamedTuple):
    sequence: Sequence
    token: Token
    position: int  # in the answer
    finish_reason: FinishReason | None

    @classmethod
    def of(cls, sequence: Sequence, token: Token) -> "Sample":
        """Appends the token."""
        position = len(sequence.token_ids) - sequence.prompt_len
        return cls(sequence, token, position, sequence.append(token.id))


class Drawn(NamedTuple):
    """The first token of each choice. The sequence's role has to fork or release it at once."""

    sequence: Sequence
    tokens: tuple[Token, ...]


class Read(NamedTuple):
    sequence: Sequence
    reading: Reading


class Failed(NamedTuple):
    """The sequence has been released."""

    sequence: Sequence
    reason: str
    is_hopeless: bool = True  # the request cannot be answered, on any node
    is_non_finite: bool = False  # the model computed NaN or infinity

    @property
    def blame(self) -> Blame | None:
        """None if another attempt may succeed."""
        if not self.is_hopeless:
            return None
        return Blame.MODEL if self.is_non_finite else Blame.REQUEST


Outcome = Sample | Drawn | Read | Failed
