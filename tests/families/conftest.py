from functools import cached_property

import pytest

from baton.checkpoint import hub
from tests.support.engine import Engine, request
from tests.support.reference import Reference
from tests.support.variants import PUBLISHED, REFUSED, TABLE, write_variant


def fetch(model):
    folder = hub.fetch_metadata(model, None)
    hub.fetch_weights(model, folder)
    return folder


class Row:
    """One checkpoint of the table, in Baton and in transformers."""

    def __init__(self, name, folder):
        self.name = name
        self.folder = fetch(PUBLISHED[name]) if name in PUBLISHED else write_variant(folder, name)
        self.refused = REFUSED.get(name, ())

    @cached_property
    def reference(self):
        return Reference(self.folder)

    @cached_property
    def engine(self):
        return Engine(self.folder)

    @staticmethod
    def requests(prompts, max_tokens=8):
        return [request(prompt, max_tokens, top_logprobs=3) for prompt in prompts]

    def check(self, prompts, engine=None, max_tokens=8, reference=None, **options):
        """Runs the prompts together, and compares the answers with transformers'."""
        answers = (engine or self.engine).run(*self.requests(prompts, max_tokens), **options)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert len(answer.tokens) == max_tokens
            (reference or self.reference).assert_scores(prompt, answer.tokens)
        return answers


@pytest.fixture(scope="module", params=[*TABLE, *PUBLISHED])
def row(request, tmp_path_factory):
    return Row(request.param, tmp_path_factory.mktemp(request.param))
