"""Lark grammars as patterns. llguidance, which reads Lark itself, is the reference."""

import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from router.api.responses.lark_regex import lark_to_regex

EDITS = r"""
// a comment
start: "*** Begin" LF edit+ "*** End" LF?
edit: "File: " path LF line* -> changed
    | "Drop: " path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
CASES = {
    EDITS: [
        '*** Begin\nFile: a/b.py\n+x = "\\"\n-\nDrop: c\n*** End',
        "*** Begin\n*** End",
        "*** Begin\nDrop: c\n+x\n*** End\n",
    ],
    'start: INT ["." D~1..2] ("#"|"//")?\nD: "0".."9"\n%import common.INT': [
        *("12", "1.25#", "1//", "1.255", "1x5", "")
    ],
    'start: "a|b"i X{2}\nX: /[x\\/]/': ["A|Bx/", "a", "a|bx"],
}


@pytest.mark.parametrize("grammar", CASES)
def test_the_pattern_accepts_what_the_grammar_does(grammar):
    def is_accepted(text):
        matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    pattern, expected = lark_to_regex(grammar), list(map(is_accepted, CASES[grammar]))
    assert [bool(re.fullmatch(pattern, text)) for text in CASES[grammar]] == expected
    assert set(expected) == {True, False}


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start: "(" start ")" | "x"', "recursive"),
        ('start: "a"\n%ignore " "', "not supported"),
        ("start: other", "not defined"),
        ('start: ("a"', "not expected"),
        ('start: "a"..', "not a valid string"),
        ('start: "a', "not a valid string"),
        ("start: " + "(" * 5000, "too deeply"),
        ("start: a0\na40: /x/" + "".join(f"\na{n}: a{n + 1} a{n + 1}" for n in range(40)), "over"),
    ],
    ids=lambda value: value[:20],
)
def test_a_grammar_that_is_no_pattern_is_refused(grammar, words):
    with pytest.raises(ValueError, match=words):
        lark_to_regex(grammar)
