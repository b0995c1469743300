"""`truncate_prompt_tokens`, against the truncation of the `tokenizers` library."""

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from router.inputs.tokenization import PromptTokenizer

WORDS = ["<s>", "</s>", *"abcdef"]


def build(folder, template):
    backend = tokenizers.Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    backend.save(str(folder / "tokenizer.json"))
    return backend, PromptTokenizer(Tokenizer(folder), len(WORDS))


@pytest.mark.parametrize("template", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kept", [3, 5, 20])
def test_the_tokens_that_the_tokenizer_adds_stay(tmp_path, template, side, kept):
    backend, tokenizer = build(tmp_path, template)
    backend.enable_truncation(kept, direction=side)
    token_ids = tokenizer.encode("a b c d e f", "prompt", add_special_tokens=True)
    truncated = tokenizer.truncate(token_ids, kept, side == "left", has_special_tokens=True)
    assert list(truncated) == backend.encode("a b c d e f").ids


def test_a_limit_that_leaves_no_room_for_text_is_refused(tmp_path):
    _, tokenizer = build(tmp_path, "<s> $A </s>")
    with pytest.raises(RequestError, match="the tokenizer adds 2"):
        tokenizer.truncate([0, 2, 1], 2, from_left=True, has_special_tokens=True)
