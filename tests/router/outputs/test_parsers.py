"""The reasoning and tool-call parsers give the same result however the text is split."""

import json
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.outputs.events import Content, ToolCallArguments, ToolCallStart
from router.outputs.parsers import formats
from router.outputs.parsers.call_parser import CallOptions
from router.outputs.parsers.parser import OutputParser
from router.outputs.parsers.reader import TextReader
from router.outputs.parsers.reasoning import ReasoningState
from router.outputs.parsers.values import ALL_BUT_STRING
from tests.support.parsing import SAMPLE_CALLS, SAMPLES, parse
from tests.support.work import lines_run

QWEN = R1 = formats.THINK_TAGS
ERNIE = formats.THINK_AND_RESPONSE_TAGS
HERMES = ERNIE_TOOLS = formats.HERMES
LLAMA, CODER = formats.LLAMA3_JSON, formats.QWEN3_CODER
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
        ((QWEN, MAY_OPEN), "<think><think>a<think>b</think></think>Hi", ("a<think>b", "Hi", [])),
        ((QWEN, MAY_OPEN), "<think>a</think>\n<think>b</think>Hi", ("ab", "Hi", [])),
        ((QWEN, MAY_OPEN), "</think>Hi", ("", "Hi", [])),
        ((QWEN, OPEN, HERMES), f"Hm.\n{CALL}\n{CALL}\n", ("Hm.", "", [WEATHER] * 2)),
        ((QWEN, OPEN, HERMES), f"{CALL} No.\n{CALL}", (f"{CALL} No.", "", [WEATHER])),
        ((QWEN, OPEN, HERMES), f"Hm.\n{CALL} No.", (f"Hm.\n{CALL} No.", "", [])),
        ((QWEN, OPEN, HERMES), f"Hm.\n{CALL}\n</think>", (f"Hm.\n{CALL}", "", [])),
        ((QWEN, OPEN, HERMES), CALL[:52], (CALL[:52], "", [])),
        ((QWEN, OPEN, HERMES), CALL[:52] + "</think>Hi", (CALL[:52], "Hi", [])),
        ((None, OFF, HERMES), f"<tool_call>\n{CALL}", ("", "", [WEATHER])),
        ((None, OFF, HERMES), f"<tool_call>{CALL}</tool_call>", ("", "", [WEATHER])),
        ((None, OFF, HERMES), CALL.removesuffix("</tool_call>") * 2, ("", "", [WEATHER] * 2)),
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
        ('{"name": "f", "arguments": null}</tool_call>', "", "{}"),
        ('{"name": "f", "arguments": ""}</tool_call>', "", "{}"),
        (r'{"name": "f", "arguments": "{\"a\": \"é\"}"}</tool_call>', "", '{"a": "é"}'),
        (r'{"arguments": "{\"a\": \"\ud800\"}", "name": "f"}', "", r'{"a": "\ud800"}'),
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
        (HERMES, '<tool_call>{"name": "f", "arguments": "words"}</tool_call>'),
        (formats.GLM45, "Write <tool_call> and then a name"),
        (formats.PYTHONIC, "[see(above)](here)"),
        (formats.PYTHONIC, "[f(a=open('x'))]"),
        (formats.PYTHONIC, "[f(a=" + "-" * 20_000 + "1)]"),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, '{"parameters": {"a": 1}, "age": 36}'),
    ],
    ids=lambda value: str(value)[:20],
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


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_reads_and_writes_its_familys_calls(name):
    tools, text = getattr(formats, name), SAMPLES[name]
    _, content, calls = parse(OutputParser(tools=tools), text)
    assert (content, [(tool, json.loads(given)) for tool, given in calls]) == ("", SAMPLE_CALLS)
    assert tools.write(SAMPLE_CALLS) == text


@pytest.mark.parametrize("name", [name for name in SAMPLES if getattr(formats, name).trigger])
def test_calls_that_end_unclosed_thinking_are_calls_and_those_in_closed_thinking_are_not(name):
    tools, text = getattr(formats, name), SAMPLES[name]
    calls = parse(OutputParser(tools=tools), text)[2]
    assert parse(OutputParser(QWEN, OPEN, tools), f"Hm.\n{text}") == ("Hm.", "", calls)
    assert parse(OutputParser(QWEN, OPEN, tools), f"{text}</think>Hi") == (text, "Hi", [])


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_calls_parse_alike_however_they_are_cut(name):
    tools, sample, chance = getattr(formats, name), SAMPLES[name], random.Random(name)
    fragments = [*tools.pieces(sample), sample, *QWEN.tags, *"\n \\'"]
    for _ in range(60):
        text = sample[: chance.randrange(len(sample) * 2)]
        for _ in range(chance.randrange(4)):
            at = chance.randint(0, len(text))
            text = text[:at] + chance.choice(fragments) + text[at + chance.randrange(9) :]
        cuts = sorted(chance.choices(range(len(text) + 1), k=9))
        state = chance.choice([OPEN, MAY_OPEN, OFF])
        whole = parse(OutputParser(QWEN, state, tools), [text])
        for pieces in (text, [text[a:b] for a, b in pairwise([0, *cuts, None])]):
            assert parse(OutputParser(QWEN, state, tools), pieces) == whole
        assert whole[2] or state is not OFF or whole[1] == text


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        ([], "12", "12"),
        ([], '\n  a "<b>"\n', '\n  a "<b>"\n'),
        (["null"], "12", "12"),
        (["null"], "None", None),
        (["number"], "12", 12),
        (["number"], "NaN", "NaN"),
        (["boolean"], "True", True),
        (["object"], "{'a': [None]}", {"a": [None]}),
        (["array"], "1, 2", [1, 2]),
        (ALL_BUT_STRING, "-1.5", -1.5),
        (ALL_BUT_STRING, "['a']", ["a"]),
        (ALL_BUT_STRING, "1,000", "1,000"),
        (ALL_BUT_STRING, "0x10", "0x10"),
        (["string", "number"], "5 # five", "5 # five"),
        (["string"], r'"a \"b\""', 'a "b"'),
        (["string"], '"a" "b"', '"a" "b"'),
        (["string"], "'a'", "'a'"),
    ],
)
def test_the_schema_gives_a_value_in_tags_its_type(types, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</tool_call>"
    options = CallOptions({"f": {"a": frozenset(types)}})
    [(_, arguments)] = parse(OutputParser(tools=CODER, options=options), call)[2]
    assert json.loads(arguments) == {"a": value}


def test_a_string_in_tags_is_streamed_and_stays_open_if_it_is_cut_off():
    parser = OutputParser(tools=CODER, options=CallOptions({"f": {"a": frozenset()}}))
    events = parser.push("<tool_call>\n<function=f>\n<parameter=a>\nrm -r /tm")
    assert events == [ToolCallStart(0, "f"), ToolCallArguments(0, '{"a": "rm -r /tm')]
    assert parser.flush() == []


@pytest.mark.parametrize("tools", [CODER, formats.PYTHONIC, formats.DEEPSEEK_V32])
@pytest.mark.parametrize("number", ["1e999", "0.12345678901234567890123"])
def test_a_number_keeps_its_digits(tools, number):
    text = tools.write([("f", {"a": [7]})]).replace("7", number)
    assert parse(OutputParser(tools=tools), text) == ("", "", [("f", f'{{"a": [{number}]}}')])


def test_llama_4s_tags_around_python_calls_are_dropped():
    text = "<|python_start|>[f(a=1)]<|python_end|>"
    assert parse(OutputParser(tools=formats.LLAMA4_PYTHONIC), text) == ("", "", [("f", '{"a": 1}')])


def test_pythons_own_literals_are_arguments():
    text = "[f(a='x, )', b=(1, None), c={'d': True})]"
    [(_, arguments)] = parse(OutputParser(tools=formats.PYTHONIC), text)[2]
    assert json.loads(arguments) == {"a": "x, )", "b": [1, None], "c": {"d": True}}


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


@pytest.mark.parametrize(
    ("tools", "state", "start", "piece"),
    [
        (HERMES, OFF, "", "\n" * 64),
        (HERMES, OFF, '<tool_call>{"name": "', "\n" * 64),
        (HERMES, OFF, '<tool_call>{"arguments": {', "\n" * 64),
        (HERMES, OPEN, CALL[:52], "a" * 64),
        (HERMES, OPEN, "", "<tool_call>{"),
        (CODER, OFF, "<tool_call><function=f><parameter=a>", "</param"),
        (formats.PYTHONIC, OFF, "[f(a=", "["),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_that_is_held_back_is_not_read_again(tools, state, start, piece, monkeypatch):
    feed, buffered = TextReader.feed, []

    def measured_feed(reader, text, *, is_last):
        feed(reader, text, is_last=is_last)
        buffered.append(len(reader._text))

    def cost(count):
        buffered.clear()
        pieces = [start, *[piece] * count]
        return lines_run(lambda: parse(OutputParser(ERNIE, state, tools), pieces)), sum(buffered)

    monkeypatch.setattr(TextReader, "feed", measured_feed)
    (lines, characters), (more_lines, more_characters) = cost(20), cost(200)
    assert more_lines < 11 * lines
    assert more_characters < 11 * characters
