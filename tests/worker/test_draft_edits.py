"""A logits processor looks ahead over drafts without changing its state."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from baton.core.request import BadWord, ReasoningConfig, SamplingParams, TokenBias
from baton.worker.logits_processors.grammar import GrammarConstraint
from baton.worker.logits_processors.registry import LOGITS_PROCESSORS

PARAMS = SamplingParams(
    12,
    temperature=1.0,
    min_p=0.1,
    biases=(TokenBias(1, 1.0),),
    repetition_penalty=1.1,
    presence_penalty=0.1,
    frequency_penalty=0.3,
    min_tokens=4,
    stop_token_ids=(1,),
    bad_words=(BadWord((1, 2)), BadWord((3, 3, 0))),
    allowed_token_ids=(1, 2),
    reasoning=ReasoningConfig("0", "12", is_open=True, max_tokens=3),
)
DIGITS = SimpleNamespace(
    token_bytes=lambda token_id: b"%d" % token_id,
    first_token=lambda text: int(text[:1]),
    single_token_bits=lambda token_id: np.array([1 << token_id]),
)
TOKENS = st.lists(st.integers(0, 5), max_size=4)


def plain(edit):
    return edit and [np.asarray(field).tolist() for field in edit]


@given(answer=TOKENS, drafts=TOKENS, later=TOKENS)
def test_edits_after_drafts_are_those_of_a_processor_that_was_given_them(answer, drafts, later):
    for kind in set(LOGITS_PROCESSORS) - {GrammarConstraint}:  # which needs its sandbox
        assert kind.applies(PARAMS)

        def given_tokens(token_ids, kind=kind):
            processor = kind(PARAMS, [4], DIGITS)
            for token_id in token_ids:
                processor.accept_token(token_id)
            return processor

        processor = given_tokens(answer)
        edits = processor.next_edit(), *processor.draft_edits(drafts)
        wanted = (given_tokens(answer + drafts[:n]).next_edit() for n in range(len(drafts) + 1))
        assert list(map(plain, edits)) == list(map(plain, wanted)), kind
        for token_id in later:
            processor.accept_token(token_id)
        assert plain(processor.next_edit()) == plain(given_tokens(answer + later).next_edit()), kind
