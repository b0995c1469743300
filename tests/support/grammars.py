"""A tiny tokenizer with a grammar builder, to see which texts a grammar allows."""

import random

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from baton.checkpoint.tokenizer import Tokenizer
from router.inputs.grammars import GrammarBuilder
from tests.support.checkpoints import END, write_tokenizer


def token_tags(tool_format):
    """Returns the tags that can be tokens. One that holds another tag is several tokens."""
    tags = tool_format.tags
    return [tag for tag in tags if sum(other in tag for other in tags) == 1]


class Model:
    def __init__(self, folder, add_tags=None, tags=()):
        path = str(write_tokenizer(folder) / "tokenizer.json")
        self.backend = tokenizers.Tokenizer.from_file(path)
        if add_tags:
            getattr(self.backend, add_tags)(list(tags))
            self.backend.save(path)
        self.grammars = GrammarBuilder(Tokenizer(folder))
        self.vocabulary = LLTokenizer(self.backend.to_str(), eos_token=END)

    def accepts(self, grammar, text):
        matcher, ids = LLMatcher(self.vocabulary, grammar), self.backend.encode(text).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def babble(self, grammar, seed):
        """Returns the text of random tokens that the grammar allows."""
        matcher, ids, choose = LLMatcher(self.vocabulary, grammar), [], random.Random(seed).choice
        while END not in ids:
            ids.append(choose([i for i, ok in enumerate(matcher.compute_logit_bias()) if ok]))
            assert matcher.consume_token(ids[-1])
        return self.backend.decode(ids[:-1], skip_special_tokens=False)
