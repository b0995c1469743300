"""Makes the detokenizer and the parser that a request's options call for."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.checkpoint.tokenizer import Tokenizer
from router.outputs.detokenizer import Detokenizer, decode_vocabulary
from router.outputs.parsers.answer_formats import AnswerFormat, AnswerParser
from router.outputs.parsers.call_parser import CallOptions
from router.outputs.parsers.reasoning import ReasoningState


@dataclass(frozen=True)
class TextOptions:
    """How to turn a request's tokens into text. They are the same for all its choices."""

    continues_prompt: bool = False
    skip_special_tokens: bool = True
    stops: tuple[str, ...] = ()
    include_stop: bool = False  # the stop string or stop token is part of the text
    reasoning_state: ReasoningState | None = None  # at a chat's end; None parses nothing
    calls: CallOptions | None = None  # None parses no tool calls


class DecoderFactory:
    """Makes a detokenizer and a parser for each choice. They share one decoded vocabulary."""

    def __init__(self, tokenizer: Tokenizer, answer_format: AnswerFormat) -> None:
        self._tokenizer = tokenizer
        self._format = answer_format
        self._token_texts = decode_vocabulary(tokenizer)
        self._special_tokens = tokenizer.special_tokens()
        self._special_ids = {text: token_id for token_id, text in self._special_tokens.items()}

    def detokenizer(self, options: TextOptions, prompt: Sequence[int]) -> Detokenizer:
        kept = self._special_tokens
        if options.skip_special_tokens:  # but the parser still has to see its tags
            state = options.reasoning_state
            tags = self._format.tags(state, options.calls) if state else ()
            kept = {self._special_ids[tag]: tag for tag in tags if tag in self._special_ids}
        context = prompt if options.continues_prompt else ()
        return Detokenizer(self._tokenizer, self._token_texts, kept, context)

    def parser(self, options: TextOptions) -> AnswerParser | None:
        """Returns None if all of the text is content."""
        state = options.reasoning_state
        return self._format.parser(state, options.calls) if state else None
