"""The list of logits processors."""

from baton.core.request import SamplingParams
from baton.worker.logits_processors.bans import BadWords, MinTokens
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.constant import AllowedTokens, LogitBias, MinP
from baton.worker.logits_processors.grammar import GrammarConstraint
from baton.worker.logits_processors.penalties import PresenceFrequencyPenalty, RepetitionPenalty
from baton.worker.logits_processors.reasoning import ReasoningBudget

# In the order in which they are applied.
LOGITS_PROCESSORS: tuple[type[LogitsProcessor], ...] = (
    LogitBias,
    RepetitionPenalty,
    PresenceFrequencyPenalty,
    MinTokens,
    BadWords,
    AllowedTokens,
    ReasoningBudget,
    GrammarConstraint,
    MinP,
)


def needs_processors(params: SamplingParams) -> bool:
    return any(kind.applies(params) for kind in LOGITS_PROCESSORS)
