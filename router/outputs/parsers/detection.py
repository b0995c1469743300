"""Chooses a model's formats for tool calls and reasoning, from its template and its tokens."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import product

from baton.core.errors import RequestError
from baton.core.settings import ReasoningParser, ToolCallParser
from router.outputs.events import ToolCallArguments, ToolCallStart
from router.outputs.parsers.formats import (
    DEFAULT_TOOL_FORMAT,
    MINIMAX_M2,
    REASONING_FORMATS,
    TOOL_FORMATS,
)
from router.outputs.parsers.parser import OutputParser
from router.outputs.parsers.tool_calls import ToolFormat, to_json

_NAME, _VALUE = "probe", "batonprobe"
_ARGUMENTS = {"key": _VALUE}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}


class FormatDetector:
    """Finds the formats that a model was trained on.

    The best evidence is how its template writes a call. If it writes none, the evidence is the tags
    that the template mentions, and then those that the tokenizer has as tokens.
    """

    def __init__(
        self,
        render_chat: Callable[[Mapping[str, object]], str],
        template_source: str,
        added_tokens: Collection[str],
    ) -> None:
        self._render_chat = render_chat
        self._source = template_source
        self._added_tokens = added_tokens

    def tools(self, asked: ToolCallParser) -> tuple[ToolCallParser, ToolFormat | None]:
        """Returns `none` for `auto` if the template writes calls in a format that is unknown."""
        if asked is ToolCallParser.NONE:
            return asked, None
        if asked is not ToolCallParser.AUTO:
            formats = TOOL_FORMATS[asked]
            return asked, (len(formats) > 1 and self._best(formats, self._prompts())) or formats[0]
        names: dict[ToolFormat, ToolCallParser] = {}
        for name, formats in TOOL_FORMATS.items():
            names |= {each: name for each in formats if each not in names}
        prompts = self._prompts()
        found = self._best(names, prompts) or (None if prompts else DEFAULT_TOOL_FORMAT)
        return (names[found], found) if found else (ToolCallParser.NONE, None)

    def reasoning(self, asked: ReasoningParser) -> ReasoningParser:
        """Goes by the template alone, since models that never reason have the tokens too."""
        if asked is not ReasoningParser.AUTO:
            return asked
        source = self._source
        if MINIMAX_M2.trigger in source:  # it has `<response>` around a tool's result
            return ReasoningParser.MINIMAX_M2
        scores = {
            name: len(tags.answer_tags)
            for name, tags in REASONING_FORMATS.items()
            if (tags.start in source or tags.end in source)
            and all(tag in source for tag in tags.answer_tags)
        }
        return max(scores, key=scores.__getitem__, default=ReasoningParser.NONE)

    def _best(self, formats: Collection[ToolFormat], prompts: list[str]) -> ToolFormat | None:
        if prompts:
            tests = product((_is_written, _is_parsed), sorted(formats, key=self._rank), prompts)
            return next((each for fits, each, prompt in tests if fits(each, prompt)), None)
        for evidence in (self._source, self._added_tokens):
            scores = {
                each: sum(1 if tag in evidence else -1 for tag in each.tags)
                for each in formats
                if (tag := each.trigger or each.optional_prefix) and tag in evidence
            }
            if scores:
                return max(scores, key=scores.__getitem__)
        return None

    def _rank(self, tools: ToolFormat) -> tuple[bool, bool]:
        """Formats with no tag come last, since their text is inside other formats' tags too."""
        return not tools.trigger, not (tools.trigger or tools.optional_prefix in self._added_tokens)

    def _prompts(self) -> list[str]:
        """Renders a call in each form that some template needs, and returns those that show it."""
        prompts = []
        forms = (_ARGUMENTS, to_json(_ARGUMENTS)), ("", None), ("a1b2c3d4e", f"functions.{_NAME}:0")
        for arguments, content, call_id in product(*forms):
            function = {"name": _NAME, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            messages = [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": content, "tool_calls": [call]},
            ]
            tools = [{"type": "function", "function": _TOOL}]
            with suppress(RequestError):
                prompts.append(self._render_chat({"messages": messages, "tools": tools}))
        return [prompt for prompt in prompts if _NAME in prompt and _VALUE in prompt]


def _is_written(tools: ToolFormat, prompt: str) -> bool:
    """Whether the prompt has the call exactly as this format writes it."""
    return bool(tools.trigger) and tools.write([(_NAME, _ARGUMENTS)]) in prompt


def _is_parsed(tools: ToolFormat, prompt: str) -> bool:
    """Whether this format's parser reads the call, which may have an id or other white space."""
    if not tools.trigger:
        call = tools.write([(_NAME, _ARGUMENTS)])
        unquoted = call.replace(f'="{_VALUE}"', f"={_VALUE}")  # in Llama 3.2's Python template
        # A list of bare calls is some other format.
        return (call in prompt or unquoted in prompt) and f"[{call}" not in prompt
    if (start := prompt.rfind(tools.trigger, 0, prompt.index(_VALUE))) < 0:
        return False
    parser = OutputParser(tools=tools)
    events = parser.push(prompt[start:]) + parser.flush()
    return events[:2] == [ToolCallStart(0, _NAME), ToolCallArguments(0, to_json(_ARGUMENTS))]
