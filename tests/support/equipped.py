"""A tiny model that has tags for thinking and calls, and a client of two clusters at once."""

import json
import shutil

import openai
import pytest
import tokenizers

from tests.support.checkpoints import END, write_tokenizer

KEY = "sesame"
SITE = "http://app.example"
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
THINK, THOUGHT, CALL, CALLED = range(END + 1, END + 5)
SECOND_END = END + 5
DEFAULT_LENGTH = 9
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}"
    "{{ m.tool_call_id }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<think>{{ '' if thinks else '</think>' }}{% endif %}"
)
FLAGS = [
    *f"--served-model-name tiny --max-num-batched-tokens 32 --api-key {KEY}".split(),
    *f"--admin-key {KEY} --allowed-origins {SITE} --trust-request-chat-template".split(),
    *("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes", "--pooling", "mean"),
    *("--logprobs-mode", "processed_logprobs", "--chat-template", TEMPLATE),
]


def write_equipped(tiny_model, folder):
    """The same weights. Its tags are special tokens, and by default it is greedy."""
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    path = str(write_tokenizer(folder) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_special_tokens([*TAGS, "<second_end>"])
    tokenizer.save(path)
    defaults = {"temperature": 0, "max_new_tokens": DEFAULT_LENGTH, "eos_token_id": [SECOND_END]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


class Both:
    """Sends each request to a disaggregated cluster and a mixed node, which must agree."""

    def __init__(self, split, mixed):
        self.split = split
        self.clients = [
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
            for server in (split, mixed)
        ]

    def complete(self, prompt, extra=None, **options):
        return self._ask(lambda client: client.completions, extra, prompt=prompt, **options)

    def chat(self, messages="Hi", extra=None, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._ask(lambda c: c.chat.completions, extra, messages=messages, **options)

    def embed(self, texts, extra=None, **options):
        return self._ask(lambda client: client.embeddings, extra, input=texts, **options)

    def _ask(self, route, extra, **options):
        extra = {"return_token_ids": True} | (extra or {})
        split, mixed = (
            route(client).create(model="tiny", extra_body=extra, **options)
            for client in self.clients
        )
        assert list(_leaves(split.to_dict())) == pytest.approx(
            list(_leaves(mixed.to_dict())), abs=1e-3
        )
        return split


def _leaves(value):
    if isinstance(value, dict):
        value = [item for item in value.items() if item[0] not in ("id", "created")]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value
