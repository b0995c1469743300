"""Decides when drafts are worth a place in a step."""

from collections import abc
from typing import Protocol

from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence
from baton.engine.speculation.mtp import MtpDrafter
from baton.engine.speculation.ngram import NgramDrafter
from baton.engine.step import Span

_LONGEST_REST_STEPS = 64


class Drafter(Protocol):
    patience: float  # how many accepted drafts for a stream it may save up against later misses

    def guess(self, sequence: Sequence, count: int) -> abc.Sequence[int | None]:
        """None stands for a token that the runner will guess."""

    def break_even(self, drafts: float) -> float:
        """How many of a stream's drafts in a step must be accepted to make up for them all."""


DRAFTERS: dict[str, abc.Callable[[SpeculativeConfig], Drafter]] = {
    "ngram": NgramDrafter,
    "mtp": MtpDrafter,
}


class Speculator:
    def __init__(self, config: SpeculativeConfig, cheap_tokens: int) -> None:
        """A step of up to `cheap_tokens` takes little longer than one of a single token."""
        self._drafter = DRAFTERS[config.method](config)
        self._most = config.num_speculative_tokens
        self._cheap_tokens = cheap_tokens
        self._rest_steps = self._resting_steps = 0
        self._savings = 0.0

    def room(self, step_tokens: int) -> int:
        """For drafts, in a step that is being made."""
        self._resting_steps -= 1
        return 0 if self._resting_steps >= 0 else self._cheap_tokens - step_tokens

    def draft(self, sequence: Sequence, room: int) -> list[Span]:
        """To follow all that it knows, a token that is still on the device included."""
        count = min(self._most, room, sequence.max_len - sequence.num_known_tokens - 1)
        if count <= 0 or sequence.request.params.depends_on_answer:
            return []
        guesses = self._drafter.guess(sequence, sequence.unseen + count)[sequence.unseen :]
        return [
            Span(sequence.row, at, 1, [] if guess is None else [guess], 0, [], True, True, True)
            for at, guess in enumerate(guesses, sequence.num_known_tokens)
        ]

    def learn(self, streams: int, drafted: int, accepted: int) -> None:
        """After each step with drafts. Each failure in a row doubles the rest that follows."""
        balance = self._savings + accepted / streams - self._drafter.break_even(drafted / streams)
        paid, self._savings = balance >= 0, min(max(balance, 0), self._drafter.patience)
        self._rest_steps = 0 if paid else min(2 * self._rest_steps + 1, _LONGEST_REST_STEPS)
        self._resting_steps = self._rest_steps
