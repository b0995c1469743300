"""Keeps the rules of every sequence that has any, and gathers their edits for a step."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from baton.core.request import Request, SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler, GrammarError
from baton.worker.grammar.matchers import MaskPendingError
from baton.worker.logits_processors.bans import BannedPhrases, MinTokens
from baton.worker.logits_processors.base import Rule
from baton.worker.logits_processors.constant import LogitBias, MinP
from baton.worker.logits_processors.edits import Edit
from baton.worker.logits_processors.grammar import Grammar
from baton.worker.logits_processors.penalties import CountPenalties, RepetitionPenalty
from baton.worker.logits_processors.thinking import ThinkingBudget

# In the order that they are applied.
RULES: tuple[type[Rule], ...] = (
    LogitBias,
    RepetitionPenalty,
    CountPenalties,
    MinTokens,
    BannedPhrases,
    ThinkingBudget,
    Grammar,
    MinP,
)


def has_rules(params: SamplingParams) -> bool:
    return any(kind.applies(params) for kind in RULES)


class SequenceRules:
    """Cheap to make: `catch_up` and `edits` do the work, beside the model."""

    def __init__(self, request: Request, vocabulary: GrammarCompiler) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._rules: list[Rule] = []
        self._unheard = list(request.token_ids[request.prompt_len :])
        self.known = len(request.token_ids)
        self.is_deferred = False  # the token that its last step drew is to be drawn again

    @property
    def may_defer(self) -> bool:
        """Not its first token on this node, which a hand-off or a fork may be waiting for."""
        return self.known > len(self._request.token_ids)

    def extend(self, token_ids: Sequence[int]) -> None:
        self._unheard += token_ids
        self.known += len(token_ids)

    def catch_up(self) -> None:
        if not self._rules:
            params, prompt = (
                self._request.params,
                self._request.token_ids[: self._request.prompt_len],
            )
            self._rules = [k(params, prompt, self._vocabulary) for k in RULES if k.applies(params)]
        unheard, self._unheard = self._unheard, []
        for rule in self._rules:
            for token_id in unheard:
                rule.push(token_id)

    def edits(self) -> dict[type[Rule], Edit]:
        return {type(rule): edit for rule in self._rules if (edit := rule.edit()) is not None}


@dataclass
class StepEdits:
    """What the rules of a step's sequences want done, by rows of a matrix of logits."""

    failures: dict[int, str] = field(default_factory=dict)
    deferred: set[int] = field(default_factory=set)  # their masks are not ready
    _groups: defaultdict[tuple[int, type[Edit]], dict[int, Any]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    @classmethod
    def gather(
        cls,
        rules: Mapping[int, SequenceRules],
        vocabulary: GrammarCompiler,
        void: Container[int] = (),
    ) -> "StepEdits":
        """The `void` rows follow a token that was deferred, and are deferred with it."""
        gathered = cls(deferred={row for row in rules if row in void})
        waiting = {row: sequence for row, sequence in rules.items() if row not in void}
        for row, sequence in list(waiting.items()):  # all first, so masks take one round trip
            try:
                sequence.catch_up()
            except GrammarError as error:
                gathered.failures[row] = str(error)
                del waiting[row]
        while waiting:
            vocabulary.catch_up()
            waiting = {row: each for row, each in waiting.items() if not gathered._add(row, each)}
        return gathered

    def _add(self, row: int, sequence: SequenceRules) -> bool:
        """Returns False if the step has to wait for this sequence's mask."""
        sequence.is_deferred = False
        try:
            for kind, edit in sequence.edits().items():
                self._groups[RULES.index(kind), type(edit)][row] = edit
        except GrammarError as error:
            self.failures[row] = str(error)
        except MaskPendingError:
            if not sequence.may_defer:
                return False
            sequence.is_deferred = True
            self.deferred.add(row)
        return True

    def __bool__(self) -> bool:
        return bool(self._groups)

    def apply(self, logits: Tensor) -> None:
        """In place, on float32."""
        for (_, kind), edits in sorted(self._groups.items(), key=lambda group: group[0][0]):
            kind.apply(logits, list(edits), list(edits.values()))
