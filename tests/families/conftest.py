from functools import cached_property

import pytest

from tests.support.engine import Engine, request
from tests.support.reference import Reference
from tests.support.variants import REFUSED, TABLE, write_variant


class Row:
    """One tiny checkpoint of the table, in Baton and in transformers."""

    def __init__(self, name, folder):
        self.name, self.folder = name, write_variant(folder, name)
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


@pytest.fixture(scope="module", params=TABLE)
def row(request, tmp_path_factory):
    return Row(request.param, tmp_path_factory.mktemp(request.param))
