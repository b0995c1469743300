"""The reasoning and tool-call parsers give the same result however the text is split."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.settings import ReasoningParser, ToolCallParser
from router.outputs.events import Content, ToolCallArguments, ToolCallStart
from router.outputs.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from router.outputs.parsers.parser import OutputParser
from router.outputs.parsers.reader import TextReader
from router.outputs.parsers.reasoning import ReasoningState
from tests.support.parsing import parse
from tests.support.work import lines_run

QWEN, R1, ERNIE = (REASONING_FORMATS[name] for name in ReasoningParser)
HERMES, LLAMA, ERNIE_TOOLS = (TOOL_FORMATS[name] for name in ToolCallParser)
OPEN, MAY_OPEN, OFF = ReasoningState
OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
BARE = f'{{"name": "weather", "parameters": {OSLO}}}'
WEATHER = ("weather", OSLO)
FRAGMENTS = [
    *QWEN.tags, *ERNIE.answer_tags, *HERMES.tags, "<|python_tag|>", CALL, BARE, CALL[:44],
    '{"name": "f"', '"arguments": {', '{"parameters": {}, ', '"name": "g"}', "</", *'<{}",:;\\\n é',
]  # fmt: skip
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)


@pytest.mark.parametrize(
    ("formats", "text", "expected"),
    [
        ((QWEN, MAY_OPEN), "<think>\nHm.\n\nSo.\n</think>\n\n  Hi\n", ("Hm.\n\nSo.", "  Hi\n", [])),
        ((QWEN, MAY_OPEN), " Use <think> tags", ("", " Use <think> tags", [])),
        ((QWEN, OFF), "<think>a</think>", ("", "<think>a</think>", [])),
        ((R1, OPEN), "Hm.\n</think>\n\nHi </think>", ("Hm.", "Hi </think>", [])),
        ((R1, OPEN), "<think>\nHm.</thi", ("Hm.</thi", "", [])),
        ((ERNIE, OPEN), "Hm.\n</think>\n\n<response>\nHi\n</response>\n", ("Hm.", "Hi", [])),
        ((ERNIE, OPEN), "Hm.\n</think>\nHi", ("Hm.", "Hi", [])),
        ((ERNIE, OPEN, ERNIE_TOOLS), f"Hm.\n</think>\n\n\n{CALL}\n", ("Hm.", "", [WEATHER])),
        ((ERNIE, OFF, ERNIE_TOOLS), f"<response>\nHi\n</response>\n{CALL}", ("", "Hi", [WEATHER])),
        ((QWEN, OPEN, HERMES), f"{CALL}</think>Hi\n{CALL}\n{CALL}", (CALL, "Hi", [WEATHER] * 2)),
        ((None, OFF, LLAMA), f"<|python_tag|>{BARE}; {BARE}\n", ("", "", [WEATHER] * 2)),
        ((None, OFF, LLAMA), '{"type": "function", ' + BARE[1:] + " Ok", ("", " Ok", [WEATHER])),
    ],
)
def test_real_formats(formats, text, expected):
    assert parse(OutputParser(*formats), [text]) == parse(OutputParser(*formats), text) == expected


@pytest.mark.parametrize(
    ("body", "content", "arguments"),
    [
        ('{"name": "f"}</tool_call>', "", "{}"),
        ('{"arguments": {"a": {}}, "name": "f"}</tool_call>', "", '{"a": {}}'),
        ('{"name": "f", "arguments": {"a": "</tool_call>}"}}', "", '{"a": "</tool_call>}"}'),
        ('{"name": "f", "arguments": {"a": "cut', "", '{"a": "cut'),
        ('{"name": "f", "arguments": {"a": 1</tool_call>Hi', "Hi", '{"a": 1'),
        ('{"name": "f", "arguments": {}, "b": 1}', ', "b": 1}', "{}"),
    ],
)
def test_an_odd_call_keeps_all_that_it_says(body, content, arguments):
    parsed = parse(OutputParser(tools=HERMES), "<tool_call>" + body)
    assert parsed == ("", content, [("f", arguments)])


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        (HERMES, "Write\n<tool_call> and then </tool_call>\n"),
        (HERMES, '<tool_call>\n{"name": "wea'),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, '{"parameters": {"a": 1}, "age": 36}'),
    ],
)
def test_what_only_looks_like_a_call_is_content(tools, text):
    assert parse(OutputParser(tools=tools), text) == ("", text, [])


@given(
    st.sampled_from([None, QWEN, ERNIE]),
    st.sampled_from(ReasoningState),
    st.sampled_from([None, HERMES, LLAMA]),
    texts,
    st.lists(st.integers(0, 200)),
)
def test_chunking_changes_nothing(reasoning, thinking, tools, text, cuts):
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    whole = parse(OutputParser(reasoning, thinking, tools), [text])
    assert parse(OutputParser(reasoning, thinking, tools), pieces) == whole
    assert parse(OutputParser(reasoning, thinking, tools), text) == whole


@given(st.sampled_from([HERMES, LLAMA]), texts, st.integers(0, 60))
def test_text_with_no_call_comes_back_whole(tools, text, length):
    _, content, calls = parse(OutputParser(tools=tools), text[:length])
    assert calls or content == text[:length]


@given(st.lists(st.dictionaries(texts, texts | st.dictionaries(texts, st.none()), max_size=2)))
def test_any_arguments_come_back_as_written(objects):
    written = [json.dumps({"name": "f", "arguments": arguments}) for arguments in objects]
    expected = ("", "", [("f", json.dumps(arguments)) for arguments in objects])
    assert parse(OutputParser(tools=LLAMA), ["; ".join(written)]) == expected
    tagged = [f"<tool_call>{call}</tool_call>" for call in written]
    assert parse(OutputParser(tools=HERMES), tagged) == expected


def test_deltas_do_not_wait_for_the_end():
    parser = OutputParser(QWEN, MAY_OPEN, HERMES)
    states = [(parser.push(text), parser.is_reasoning)[1] for text in ("<think>", "a", "</think>")]
    assert states == [True, True, False]
    assert parser.push("Hi\n<tool") == [Content("Hi")]
    assert not parser.has_calls
    started = parser.push('_call>{"name": "f", "arguments": {"a')
    assert started == [ToolCallStart(0, "f"), ToolCallArguments(0, '{"a')]
    assert parser.has_calls


@pytest.mark.parametrize(
    ("prompt", "continued", "thinking"),
    [
        ("<|im_start|>assistant\n<think>\n", "", OPEN),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "", OFF),
        ("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n", "", MAY_OPEN),
        ("assistant\n<think>Well,", "<think>Well,", OPEN),
        ("assistant\nWell,", "Well,", OFF),
    ],
)
def test_the_end_of_the_prompt_decides_the_thinking(prompt, continued, thinking):
    assert QWEN.state_after(prompt, continued) is thinking


@pytest.mark.parametrize("start", ["", '<tool_call>{"name": "', '<tool_call>{"arguments": {'])
def test_text_that_is_held_back_is_not_read_again(start, monkeypatch):
    feed, buffered = TextReader.feed, []

    def measured_feed(reader, text, *, is_last):
        feed(reader, text, is_last=is_last)
        buffered.append(len(reader._text))

    def cost(count):
        buffered.clear()
        pieces = [start, *["\n" * 64] * count]
        return lines_run(lambda: parse(OutputParser(ERNIE, OFF, HERMES), pieces)), sum(buffered)

    monkeypatch.setattr(TextReader, "feed", measured_feed)
    (lines, characters), (more_lines, more_characters) = cost(50), cost(500)
    assert more_lines < 11 * lines
    assert more_characters < 11 * characters
