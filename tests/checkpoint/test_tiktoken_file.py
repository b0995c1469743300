"""Kimi's tokenizer, which has no tokenizer.json, against the tiktoken library."""

import json
from base64 import b64encode

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st
from llguidance import LLTokenizer

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import BatonError

TEXT = "Hello world, it's 1234567 o'CLOCK. HelloWorld你好世界abc  café\n\n  x/y\r\n"
# As published with Kimi-K2, in the syntax of tiktoken's regular expressions.
UPPER, LOWER = (
    rf"[{each}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for each in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
)
OTHERS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERN = "|".join([r"[\p{Han}]+", *WORDS, OTHERS])
# Every short piece of the text, so that merges compete, and a wrong split would join its sides.
PIECES = (
    TEXT.encode()[at : at + size] for size in (3, 2, 4, 6) for at in range(len(TEXT.encode()))
)
TOKENS = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *PIECES])
RANKS = {token: rank for rank, token in enumerate(TOKENS)}
END, CALL = len(RANKS) + 2, len(RANKS) + 11
SPECIAL = {"<|im_end|>": END, "<|tool_call_begin|>": CALL, f"<|reserved_token_{END + 1}|>": END + 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    lines = (f"{b64encode(token).decode()} {rank}\n" for token, rank in RANKS.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this must not run')")
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            END: {"content": "<|im_end|>", "special": True},
            CALL: {"content": "<|tool_call_begin|>", "special": False},
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def theirs():
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)


@given(parts=st.lists(st.sampled_from([*TEXT, *TEXT.split(), *SPECIAL, "☃", "\u0301"])))
@example(parts=[TEXT])
def test_the_ids_are_those_of_tiktoken(ours, theirs, parts):
    text = "".join(parts)
    ids = theirs.encode(text, allowed_special="all")
    assert ours.encode(text, add_special_tokens=True) == ids
    assert ours.decode(ids, skip_special_tokens=False) == text


def test_its_special_tokens_end_answers_and_grammars_can_spell_with_it(ours):
    assert ours.eos_token_id == END
    assert ours.decode([END, CALL]) == "<|tool_call_begin|>"
    vocabulary = LLTokenizer(ours.backend.to_str(), eos_token=END)
    assert vocabulary.decode_str(vocabulary.tokenize_str(TEXT)) == TEXT


def test_a_damaged_file_is_named(folder, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text((folder / "tokenizer_config.json").read_text())
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.example/spec/v1\n")
    with pytest.raises(BatonError, match=r"tiktoken\.model must have a token in base64"):
        Tokenizer(tmp_path)
