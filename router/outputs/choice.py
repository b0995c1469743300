"""Turns one choice's tokens into what its client is sent: text, or reasoning and calls too."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.request import FinishReason, Request, Token
from router.dispatch.sequence import RouterSequence
from router.outputs.detokenizer import Detokenizer, StopStringMatcher, decode_vocabulary
from router.outputs.events import Content, OutputEvent
from router.outputs.parsers.parser import OutputParser
from router.outputs.parsers.reasoning import ReasoningFormat, ReasoningState
from router.outputs.parsers.tool_calls import ToolFormat

_bare_token = cache(Token)


@dataclass(frozen=True)
class TextOptions:
    """The same for every choice of a request."""

    continues_prompt: bool = False
    skips_special_tokens: bool = True
    stops: tuple[str, ...] = ()
    keeps_stop: bool = False  # the stop string or token is part of the text
    opening: ReasoningState | None = None  # None looks for no reasoning
    reads_calls: bool = False


class DecoderFactory:
    """Makes the detokenizers and parsers of one model's answers."""

    def __init__(
        self, tokenizer: Tokenizer, reasoning: ReasoningFormat | None, calls: ToolFormat
    ) -> None:
        self._tokenizer = tokenizer
        self._reasoning = reasoning
        self._calls = calls
        self._spellings: Sequence[str] | None = None
        self._special_tokens = tokenizer.special_tokens()
        self._special_ids = {text: token_id for token_id, text in self._special_tokens.items()}

    def load(self) -> Sequence[str]:
        """Decodes the whole vocabulary, once. A worker process never needs it."""
        if self._spellings is None:
            self._spellings = decode_vocabulary(self._tokenizer)
        return self._spellings

    def detokenizer(self, rules: TextOptions, request: Request) -> Detokenizer:
        kept = self._special_tokens
        if rules.skips_special_tokens:
            tags = [tag for form in self._forms(rules) if form for tag in form.tags]
            kept = {self._special_ids[tag]: tag for tag in tags if tag in self._special_ids}
        prompt = request.token_ids if rules.continues_prompt else ()
        return Detokenizer(self._tokenizer, self.load(), kept, prompt)

    def parser(self, rules: TextOptions) -> OutputParser | None:
        reasoning, calls = self._forms(rules)
        if not (reasoning or calls):
            return None
        return OutputParser(reasoning, rules.opening or ReasoningState.OFF, calls)

    def _forms(self, rules: TextOptions) -> tuple[ReasoningFormat | None, ToolFormat | None]:
        reasoning = self._reasoning if rules.opening else None
        return reasoning, self._calls if rules.reads_calls else None


@dataclass(slots=True)
class OutputDelta:
    """What a choice has added since its last piece."""

    choice: "ChoiceState"
    tokens: list[Token]
    deltas: list[OutputEvent]  # what a parser took out of the text: reasoning and calls
    text: str = ""
    finish_reason: FinishReason | None = None


class ChoiceState:
    def __init__(
        self,
        index: int,
        sequence: RouterSequence,
        leader: RouterSequence,
        rules: TextOptions | None,
        decoding: DecoderFactory,
    ) -> None:
        """With no `rules` only the prompt is read, and the token that a node draws is dropped."""
        self.index = index  # among those of all the request's prompts
        self.sequence = sequence
        self.leader = leader
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.has_ended = False
        self.only_reads = rules is None
        self.embedding: Sequence[float] = ()
        if rules:
            self._detokenizer = decoding.detokenizer(rules, sequence.request)
            self._stops = StopStringMatcher(rules.stops, rules.keeps_stop) if rules.stops else None
            self._parser = decoding.parser(rules)
            self._unspoken = () if rules.keeps_stop else sequence.request.params.stop_token_ids

    def catch_up(self, piece: OutputDelta) -> None:
        """Adds the sequence's newest token. It must be called for each."""
        if self.only_reads:
            piece.finish_reason = FinishReason.LENGTH
            # An eighth of the memory of a tuple of floats.
            self.embedding, self.sequence.embedding = array("f", self.sequence.embedding), ()
            return
        sequence, stops = self.sequence, self._stops
        token = sequence.tokens[self.completion_tokens]
        if token.logprobs:  # only the piece keeps them, so a stream holds none that it has sent
            sequence.tokens[self.completion_tokens] = _bare_token(token.id)
        self.completion_tokens += 1
        piece.tokens.append(token)
        finish_reason = sequence.finish_reason
        if not finish_reason:
            text = self._detokenizer.push(token.id)
        else:
            text = "" if token.id in self._unspoken else self._detokenizer.push(token.id)
            text += self._detokenizer.flush()
        if stops and self.completion_tokens > sequence.request.params.min_tokens:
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

    def cut_short(self, piece: OutputDelta) -> None:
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

    def _parse(self, parser: OutputParser, text: str, piece: OutputDelta) -> None:
        was_thinking = parser.is_thinking
        deltas = parser.push(text)
        self.reasoning_tokens += was_thinking or parser.is_thinking
        for delta in deltas + parser.flush() if piece.finish_reason else deltas:
            if isinstance(delta, Content):
                piece.text += delta.text
            else:
                piece.deltas.append(delta)
