"""A grammar that a router let through still cannot hurt a node, or another grammar's sequences."""

import os
import signal
from contextlib import suppress

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton.sandbox.protocol import CallBudget
from baton.worker.grammar import matchers as limits
from baton.worker.grammar.matchers import MaskPendingError, MatcherPool
from tests.support.checkpoints import END, write_tokenizer

pytestmark = pytest.mark.model

WORD = LLMatcher.grammar_from_regex("abc[0-9]")
CHAIN = LLMatcher.grammar_from_lark(
    "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(30_000)) + 'a30000: "a"'
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return (write_tokenizer(tmp_path_factory.mktemp("bytes")) / "tokenizer.json").read_text()


@pytest.fixture(scope="module")
def matchers(source):
    return MatcherPool(source, END + 1, [END])


def mask_of(matchers, matcher):
    while True:
        matchers.compute_masks()  # it blocks on the process for a while
        with suppress(MaskPendingError):
            return matcher.next_mask()


@pytest.fixture
def walk(matchers, source):
    """Takes a bystander one character on, and compares its mask with llguidance's own."""
    tokenizer = LLTokenizer(source, END + 1, [END])
    ours, theirs = matchers.new_matcher(WORD), LLMatcher(tokenizer, WORD)

    def walk(character):
        [token_id] = tokenizer.tokenize_str(character)
        ours.accept_token(token_id)
        assert theirs.consume_token(token_id)
        assert mask_of(matchers, ours) == (theirs.compute_bitmask(), True, None)
        return ours

    return walk


@pytest.mark.parametrize(
    ("grammar", "budget", "words"),
    [
        (CHAIN, CallBudget(60, 384 << 20), "crashed"),
        (LLMatcher.grammar_from_regex("a?" * 40_000), CallBudget(60, 16 << 20), "16 MiB"),
        (LLMatcher.grammar_from_regex("b?" * 40_000), CallBudget(0.1, 384 << 20), "0.1 s"),
    ],
    ids=["stack", "memory", "time"],
)
def test_compiling_fails_only_its_own_sequences(
    matchers, walk, monkeypatch, grammar, budget, words
):
    walk("a")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "COMPILE_BUDGET", budget)
        matchers.prepare(grammar)
    doomed = matchers.new_matcher(grammar)
    walk("b")
    assert words in mask_of(matchers, doomed).error


def test_masks_have_a_budget_and_the_grammar_works_again_afterwards(matchers, walk, monkeypatch):
    matchers.prepare(grammar := LLMatcher.grammar_from_regex("(.|\n)*"))
    slow = matchers.new_matcher(grammar)
    for _ in range(300_000):
        slow.accept_token(64)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "FIRST_MASK_CPU_S", 0.01)
        patch.setattr(limits, "TOKEN_CPU_S", 0)
        assert "0.01 s of processor time" in mask_of(matchers, slow).error
    walk("a")
    matchers.prepare(grammar)
    assert matchers.new_matcher(grammar).next_mask().error is None


def test_a_mask_that_is_late_holds_up_no_other_grammar(matchers, walk):
    matchers.prepare(grammar := LLMatcher.grammar_from_regex(".*"))
    late = matchers.new_matcher(grammar)
    os.kill(late.grammar.process.pid, signal.SIGSTOP)
    late.accept_token(64)
    walk("a")
    with pytest.raises(MaskPendingError):
        late.next_mask()
    os.kill(late.grammar.process.pid, signal.SIGCONT)
    assert mask_of(matchers, late).error is None


def test_a_sequence_goes_on_when_its_process_is_killed(walk):
    os.kill(walk("a").grammar.process.pid, signal.SIGKILL)
    walk("b")
    walk("c")


def test_the_processes_of_unused_grammars_end(matchers, walk):
    processes = []
    for number in range(40):
        matchers.prepare(grammar := LLMatcher.grammar_from_regex(str(number)))
        processes.append(matchers.new_matcher(grammar).grammar.process)
    assert [process.is_alive for process in processes] == [False] * 7 + [True] * 33
    walk("a")
