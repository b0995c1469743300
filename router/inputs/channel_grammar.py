"""Derives from a `ChannelFormat` the Lark grammar of the messages after the reasoning."""

import json

from router.inputs.answer_grammar import AnswerGrammar, cannot_write
from router.inputs.json_schemas import JsonSchema
from router.inputs.lark_rules import LarkRules, without
from router.outputs.parsers.channels import HEADER_WORD_RUN, ChannelFormat


class ChannelGrammar(AnswerGrammar):
    """Allows one call at most, since the token after a call ends the answer."""

    def __init__(self, channels: ChannelFormat, rules: LarkRules, *, is_in_body: bool) -> None:
        """`is_in_body` says that the prompt ends inside the text of a message."""
        self._format = channels
        self._rules = rules
        self._is_in_body = is_in_body
        self._calls: list[str] = []  # the rule of each tool
        text = rules.text
        self._opening = text(channels.opening)
        type_tag, json_type = text(channels.type_tag), text(channels.json_type)
        # The model writes the tag before the type, and its template does not.
        self._header_end = rules.rule(
            f'(" "? {type_tag} {json_type} | " " {json_type})? {text(channels.body_tag)}'
        )

    def add_tool(self, name: str, schema: JsonSchema, *, is_strict: bool) -> None:
        channels, text = self._format, self._rules.text
        if not (name and name.isprintable() and HEADER_WORD_RUN.fullmatch(name)):
            raise cannot_write(f"the name {name[:200]!r}")
        recipient = f'" " {text(channels.recipient_mark + channels.namespace)} {text(name)}'
        channel = text(channels.channel_tag + channels.call_channel)
        header = f"({channel} {recipient} | {recipient} {channel}) {self._header_end}"
        self._calls.append(self._rules.rule(f"{header} {self._rules.json(schema)}"))

    def calls(self) -> str:
        return self._rules.lark(f"{self._to_header()} {self._call()}")

    def calls_or_json(self, schema: JsonSchema) -> str:
        answer = f"{self._to_answer()} {self._rules.json(schema)}"
        return self._rules.lark(f"{self._to_header()} {self._call()} | {answer}")

    def text_then_calls(self) -> str:
        channels, rules = self._format, self._rules
        text = rules.terminal(without(*channels.end_tags))
        ended = f"{rules.text_before(text, channels.end_tag)} {self._opening}"
        preamble = rules.text(channels.header(channels.call_channel))
        last = f"{self._call()} | ({self._answer_header()} | {preamble}) {text}?"
        messages = rules.rule(f"({preamble} {ended})* ({last})")
        if self._is_in_body:
            return rules.lark(f"{text}? | {ended} {messages}")
        return rules.lark(f"{self._to_header()} {messages}")

    def text_in(self, grammar: str) -> str:
        """Refers to the grammar by name, since its rules may have the same names as ours."""
        is_lark = not grammar.lstrip().startswith("{")
        first, *others = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
        name = first.get("name") or "answer"
        own = {"lark_grammar": self._rules.lark(f"{self._to_answer()} @{name}")}
        return json.dumps({"grammars": [own, first | {"name": name}, *others]})

    def _call(self) -> str:
        return self._rules.rule(" | ".join(self._calls))

    def _to_header(self) -> str:
        """The opening is optional, since the grammar may start after reasoning or the prompt."""
        if self._is_in_body:
            return f"{self._rules.text(self._format.end_tag)} {self._opening}"
        return f"({self._opening})?"

    def _to_answer(self) -> str:
        return "" if self._is_in_body else f"{self._to_header()} {self._answer_header()}"

    def _answer_header(self) -> str:
        channel = self._format.channel_tag + self._format.answer_channel
        return f"{self._rules.text(channel)} {self._header_end}"
