"""Harmony's messages become reasoning, text and calls, however the text is split."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.outputs.events import Content, Reasoning, ToolCallArguments, ToolCallStart
from router.outputs.parsers.channel_parser import ChannelParser
from router.outputs.parsers.formats import HARMONY
from router.outputs.parsers.reasoning import ReasoningState
from tests.support.parsing import parse
from tests.support.work import lines_run

NEXT = "<|end|><|start|>assistant"
THOUGHT, PREAMBLE, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
CALL = "<|channel|>commentary to=functions.go <|constrain|>json<|message|>"
OSLO = '{"to": "Oslo"}'
GO = [("go", OSLO)]
FRAGMENTS = [
    *HARMONY.tags, NEXT, THOUGHT, PREAMBLE, FINAL, CALL, OSLO, "assistant", "analysis", " to=",
    "functions.go", "json", "null", "<|", "a" * 40, *'<{}"\\\n é',
]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}Hm.\n{NEXT}{FINAL} a < b\n", ("Hm.\n", " a < b\n", [])),
        (f"{THOUGHT}A{NEXT}{THOUGHT}B{NEXT}{PREAMBLE}C{NEXT}{FINAL}D", ("A\nB", "C\nD", [])),
        (f"{THOUGHT}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{CALL}{OSLO}<|call|>", ("Hm.", "Wait.", GO)),
        (f" to=functions.go<|channel|>commentary json<|message|>{OSLO}", ("", "", GO)),
        (f"<|channel|>analysis to=go code<|message|>{OSLO}", ("", "", GO)),
        (f"<|channel|>commentary to=functions.go{PREAMBLE}{OSLO}", ("", "", GO)),
        (f"{CALL}{OSLO}{NEXT}{CALL}\n{OSLO}\n", ("", "", GO * 2)),
        (f"{CALL}", ("", "", [("go", "{}")])),
        (f"{CALL}null", ("", "", [("go", "{}")])),
        (CALL + r'"{\"to\": \"Oslo\"}"', ("", "", GO)),
        (CALL + '{"a": "<|end|>"}', ("", "", [("go", '{"a": "<|end|>"}')])),
        ("<|channel|>analysis to=python<|message|>1 + 1", ("", "", [("python", "1 + 1")])),
        (f"<|channel|>final <|constrain|>JSON<|message|>{OSLO}<|return|>", ("", OSLO, [])),
        (f"<|channel|>commentary to=assistant{FINAL}Hi", ("", "Hi", [])),
        (f"<|channel|>?? 2?<|message|>Hi<|end|>{FINAL}!", ("", "Hi\n!", [])),
        ("<|channel|>final It is 4.", ("", "It is 4.", [])),
        ("<|channel|>analysis " + "Hm. " * 40, ("Hm. " * 40, "", [])),
        (" to be sure\n", ("", " to be sure\n", [])),
        (f"{THOUGHT}Write {FINAL}.{NEXT}{FINAL}Hi", ("Write final.", "Hi", [])),
    ],
)
def test_real_answers(text, expected):
    assert parse(ChannelParser(HARMONY), [text]) == parse(ChannelParser(HARMONY), text) == expected


def test_an_answer_that_is_cut_off_at_any_token_shows_no_header():
    tokens = [
        *("<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"),
        *("<|channel|>", "comment", "ary", " to", "=", "functions", ".go", " ", "<|constrain|>"),
        *("json", "<|message|>", '{"to', '": "Oslo"}'),
    ]
    results = [parse(ChannelParser(HARMONY), tokens[:n], is_cut_off=True) for n in range(21)]
    cut_call = ("Hm.", "", [("go", '{"to')])
    assert results == [("", "", [])] * 4 + [("Hm.", "", [])] * 15 + [cut_call, ("Hm.", "", GO)]


def test_what_is_not_parsed_is_content():
    text = f"{THOUGHT}Hm.{NEXT}{CALL}{OSLO}"
    assert parse(ChannelParser(HARMONY, parses_calls=False), text) == ("Hm.", OSLO, [])
    assert parse(ChannelParser(HARMONY, parses_reasoning=False), text) == ("", "Hm.", GO)


def test_deltas_do_not_wait_for_the_end():
    parser = ChannelParser(HARMONY)
    assert parser.push(f"{THOUGHT}Hm") == [Reasoning("Hm")]
    assert parser.push(NEXT + CALL + '{"a') == [ToolCallStart(0, "go"), ToolCallArguments(0, '{"a')]
    assert ChannelParser(HARMONY).push("No header") == [Content("No header")]


@given(
    st.sampled_from(ReasoningState),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.lists(st.integers(0, 200)),
    st.booleans(),
)
def test_chunking_changes_nothing(state, text, cuts, is_cut_off):
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    whole = parse(ChannelParser(HARMONY, state), [text], is_cut_off)
    assert parse(ChannelParser(HARMONY, state), pieces, is_cut_off) == whole
    assert parse(ChannelParser(HARMONY, state), text, is_cut_off) == whole


@pytest.mark.parametrize(
    ("start", "piece"), [("", "<|channel|>a "), (THOUGHT, "<|"), (CALL, "a"), (CALL, "{")]
)
def test_the_work_is_linear_in_the_text(start, piece):
    def cost(count):
        return lines_run(lambda: parse(ChannelParser(HARMONY), [start, *[piece] * count]))

    assert cost(200) < 11 * cost(20)
