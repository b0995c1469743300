"""Incremental detokenization, text offsets and stop strings."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.request import Token
from router.api.openai.encoders.logprobs import TextOffsets
from router.outputs.decoders import DecoderFactory, TextOptions
from router.outputs.detokenizer import Detokenizer, StopStringMatcher, decode_vocabulary
from router.outputs.parsers.answer_formats import TaggedAnswer
from router.outputs.parsers.formats import THINK_TAGS
from router.outputs.parsers.reasoning import ReasoningState
from tests.support.checkpoints import write_tokenizer
from tests.support.grammars import Model


@pytest.fixture(scope="module")
def by_bytes(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def like_llama_2(tmp_path_factory):
    """A tokenizer that marks spaces, drops the first one, and writes rare characters as bytes."""
    names = ["▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def detokenizer(tokenizer, prompt=()):
    return Detokenizer(tokenizer, decode_vocabulary(tokenizer), {}, prompt)


def stream(text, token_ids):
    return [*map(text.push, token_ids), text.flush()]


@given(token_ids=st.lists(st.integers(0, 270)), prompt=st.lists(st.integers(0, 255)))
def test_pieces_join_to_the_whole_text_whatever_the_bytes(by_bytes, token_ids, prompt):
    assert "".join(stream(detokenizer(by_bytes, prompt), token_ids)) == by_bytes.decode(token_ids)


def test_a_character_is_sent_only_once_it_is_whole(by_bytes):
    token_ids = by_bytes.encode("a🏃b", add_special_tokens=False)
    assert stream(detokenizer(by_bytes), token_ids) == ["a", "", "", "", "🏃", "b", ""]


def test_a_completion_keeps_its_first_space(like_llama_2):
    assert "".join(stream(detokenizer(like_llama_2, [0]), [1, 0])) == " b a"
    assert "".join(stream(detokenizer(like_llama_2), [1, 0])) == "b a"


@given(text=st.text())
def test_the_bytes_of_tokens_join_to_their_text(by_bytes, text):
    token_ids = by_bytes.encode(text, add_special_tokens=False)
    assert b"".join(map(by_bytes.token_bytes, token_ids)) == text.encode()


def test_a_token_is_spelled_with_its_space_or_as_its_byte(like_llama_2):
    assert [like_llama_2.token_bytes(i) for i in (0, 2 + 0x20, 2 + 0xF0, 999)] == [
        b" a",
        b" ",
        b"\xf0",
        b"",
    ]


def test_offsets_leave_out_what_a_tokenizer_puts_before_a_prompt(like_llama_2):
    offsets = TextOffsets(like_llama_2.token_bytes)
    assert offsets.echo([Token(0), Token(1)], "a b", ()) == [0, 1]
    assert offsets.advance([Token(0), Token(1)], ()) == [3, 5]


def test_a_stray_byte_after_a_good_one_does_not_end_the_text(like_llama_2):
    text = "".join(stream(detokenizer(like_llama_2), [2 + ord("x"), 2 + 0xFF, 0, 1]))
    assert text == "x\ufffd a b"


@given(
    pieces=st.lists(st.text("ab\n", max_size=4)),
    stops=st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    text = whole = "".join(pieces)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            text = whole[: end - max(map(len, ending))]
            break
    matcher, sent = StopStringMatcher(stops), ""
    for piece in pieces:
        sent += "" if matcher.matched else matcher.push(piece)
    assert (sent + matcher.flush(), matcher.matched in stops) == (text, text != whole)


def test_only_what_could_begin_a_stop_string_is_held_back():
    matcher = StopStringMatcher(["</end>"])
    assert [matcher.push(piece) for piece in ("a <", "/e", "m> <b")] == ["a ", "", "</em> <b"]


@pytest.mark.parametrize(
    ("state", "text"), [(ReasoningState.OPEN, "a</think>b"), (ReasoningState.OFF, "ab")]
)
def test_a_special_reasoning_tag_is_kept_only_for_a_parser(tmp_path, state, text):
    model = Model(tmp_path, "add_special_tokens", THINK_TAGS.tags)
    decoders = DecoderFactory(Tokenizer(tmp_path), TaggedAnswer(THINK_TAGS))
    pieces = decoders.detokenizer(TextOptions(reasoning_state=state), ())
    assert "".join(stream(pieces, model.backend.encode("a</think>b").ids)) == text
