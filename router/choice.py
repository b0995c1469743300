"""Turns one choice's tokens into what its client is sent: text, or reasoning and calls too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.core.request import FinishReason, Request, Token
from router.job import Job
from router.parsers.choice import ChoiceParser
from router.parsers.deltas import Content, Delta
from router.text import Detokenizer, StopStrings


@dataclass(frozen=True)
class TextRules:
    """The same for every choice of a request."""

    detokenizer: Callable[[Request], Detokenizer]
    stops: Sequence[str] = ()
    keeps_stop: bool = False  # the stop string or token is part of the text
    parser: Callable[[], ChoiceParser] | None = None


@dataclass(slots=True)
class Piece:
    """What a choice has added since its last piece."""

    choice: "Choice"
    tokens: list[Token]
    deltas: list[Delta]  # what a parser took out of the text: reasoning and calls
    text: str = ""
    finish_reason: FinishReason | None = None


class Choice:
    def __init__(self, index: int, job: Job, leader: Job, rules: TextRules | None) -> None:
        """With no `rules` only the prompt is read, and the token that a node draws is dropped."""
        self.index = index  # among those of all the request's prompts
        self.job = job
        self.leader = leader
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.has_ended = False
        self.only_reads = rules is None
        if rules:
            self._detokenizer = rules.detokenizer(job.request)
            self._stops = StopStrings(rules.stops, rules.keeps_stop) if rules.stops else None
            self._parser = rules.parser() if rules.parser else None
            self._unspoken = () if rules.keeps_stop else job.request.params.stop_token_ids

    def catch_up(self, piece: Piece) -> None:
        """Adds the job's newest token. It must be called for each."""
        if self.only_reads:
            piece.finish_reason = FinishReason.LENGTH
            return
        job, stops = self.job, self._stops
        token = job.tokens[self.completion_tokens]
        self.completion_tokens += 1
        piece.tokens.append(token)
        finish_reason = job.finish_reason
        if not finish_reason:
            text = self._detokenizer.push(token.id)
        else:
            text = "" if token.id in self._unspoken else self._detokenizer.push(token.id)
            text += self._detokenizer.flush()
        if stops and self.completion_tokens > job.request.params.min_tokens:
            text = stops.push(text)
            if stops.found:
                finish_reason = finish_reason or FinishReason.STOP  # `length` outranks it
            elif finish_reason:
                text += stops.flush()
        piece.finish_reason = finish_reason
        if self._parser:
            self._parse(self._parser, text, piece)
        else:
            piece.text += text

    def cut_short(self, piece: Piece) -> None:
        """Ends it with the text that was being held back."""
        piece.finish_reason, text = FinishReason.ABORT, self._detokenizer.flush()
        if self._stops:
            text = self._stops.push(text) + self._stops.flush()
        if self._parser:
            reasoning_tokens = self.reasoning_tokens
            self._parse(self._parser, text, piece)
            self.reasoning_tokens = reasoning_tokens
        else:
            piece.text += text

    def _parse(self, parser: ChoiceParser, text: str, piece: Piece) -> None:
        was_thinking = parser.is_thinking
        deltas = parser.push(text)
        self.reasoning_tokens += was_thinking or parser.is_thinking
        for delta in deltas + parser.flush() if piece.finish_reason else deltas:
            if isinstance(delta, Content):
                piece.text += delta.text
            else:
                piece.deltas.append(delta)
