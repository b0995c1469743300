"""Makes the detokenizer and the parser that a request's options call for."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.checkpoint.tokenizer import Tokenizer
from router.outputs.detokenizer import Detokenizer, decode_vocabulary
from router.outputs.parsers.call_parser import CallOptions
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT
from router.outputs.parsers.parser import OutputParser
from router.outputs.parsers.reasoning import ReasoningFormat, ReasoningState
from router.outputs.parsers.tool_calls import ToolFormat


@dataclass(frozen=True)
class TextOptions:
    """How to turn a request's tokens into text. They are the same for all its choices."""

    continues_prompt: bool = False
    skip_special_tokens: bool = True
    stops: tuple[str, ...] = ()
    include_stop: bool = False  # the stop string or stop token is part of the text
    reasoning_state: ReasoningState | None = None  # at the prompt's end; None parses no reasoning
    calls: CallOptions | None = None  # None parses no tool calls


class DecoderFactory:
    """Makes a detokenizer and a parser for each choice. They share one decoded vocabulary."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        reasoning_format: ReasoningFormat | None,
        tool_format: ToolFormat | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._reasoning_format = reasoning_format
        self._tool_format = tool_format or DEFAULT_TOOL_FORMAT
        self._token_texts = decode_vocabulary(tokenizer)
        self._special_tokens = tokenizer.special_tokens()
        self._special_ids = {text: token_id for token_id, text in self._special_tokens.items()}

    def detokenizer(self, options: TextOptions, prompt: Sequence[int]) -> Detokenizer:
        kept = self._special_tokens
        if options.skip_special_tokens:  # but the parser still has to see its tags
            formats = self._formats(options) if self._needs_parser(options) else ()
            tags = [tag for used in formats if used for tag in used.tags]
            kept = {self._special_ids[tag]: tag for tag in tags if tag in self._special_ids}
        context = prompt if options.continues_prompt else ()
        return Detokenizer(self._tokenizer, self._token_texts, kept, context)

    def parser(self, options: TextOptions) -> OutputParser | None:
        """Returns None if all of the text is content."""
        if not self._needs_parser(options):
            return None
        reasoning, tools = self._formats(options)
        state = options.reasoning_state or ReasoningState.OFF
        return OutputParser(reasoning, state, tools, options.calls)

    def _needs_parser(self, options: TextOptions) -> bool:
        reasoning, tools = self._formats(options)
        may_reason = options.reasoning_state is not ReasoningState.OFF
        return bool(tools or (reasoning and (may_reason or reasoning.answer_tags)))

    def _formats(self, options: TextOptions) -> tuple[ReasoningFormat | None, ToolFormat | None]:
        reasoning = self._reasoning_format if options.reasoning_state else None
        return reasoning, self._tool_format if options.calls else None
