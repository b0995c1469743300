"""The scheduler must know which requests have a stateful processor, since those take no drafts."""

from baton.core.request import BadWord, ReasoningConfig, SamplingParams, TokenBias
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.registry import LOGITS_PROCESSORS

OPTIONS = [
    {},
    {"biases": (TokenBias(1, 1.0),)},
    {"repetition_penalty": 1.1},
    {"presence_penalty": 0.1},
    {"frequency_penalty": 0.1},
    {"min_tokens": 2, "stop_token_ids": (1,)},
    {"bad_words": (BadWord((1, 2)),)},
    {"reasoning": ReasoningConfig("<t>", "</t>", is_open=True, max_tokens=0)},
    {"grammar": ""},
    {"min_p": 0.1, "temperature": 1.0},
]


def test_a_request_depends_on_its_answer_exactly_if_a_processor_of_it_reads_tokens():
    covered = set()
    for options in OPTIONS:
        params = SamplingParams(4, **options)
        kinds = {kind for kind in LOGITS_PROCESSORS if kind.applies(params)}
        is_stateful = any(kind.accept_token is not LogitsProcessor.accept_token for kind in kinds)
        assert params.depends_on_answer == is_stateful, options
        covered |= kinds
    assert covered == set(LOGITS_PROCESSORS)
