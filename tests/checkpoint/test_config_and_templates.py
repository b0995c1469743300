import json

import pytest

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import BatonError, RequestError
from tests.support.checkpoints import END, write_tokenizer


def test_end_tokens_come_from_both_configs(tiny_model):
    assert ModelConfig.read(tiny_model, '{"eos_token_id": [3, 4]}').eos_token_ids == (3, 4, END)


def test_a_broken_config_is_named(tmp_path):
    with pytest.raises(BatonError, match=r"has no config\.json"):
        ModelConfig.read(tmp_path)
    (tmp_path / "config.json").write_text('{"vocab_size": 5,')
    with pytest.raises(BatonError, match=r"config\.json: Invalid JSON"):
        ModelConfig.read(tmp_path)


def render(folder, template, content="<b>{{ é }}"):
    (write_tokenizer(folder) / "chat_template.jinja").write_text(template)
    return Tokenizer(folder).render_chat({"messages": [{"role": "user", "content": content}]})


def test_a_template_gets_the_helpers_it_expects_and_leaves_text_alone(tmp_path):
    template = (
        "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ eos_token }}"
    )
    assert render(tmp_path, template) == '"<b>{{ é }}"<end>'


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "alternate"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_templates_refusal_is_the_requests_error(tmp_path, template, words):
    with pytest.raises(RequestError, match=words):
        render(tmp_path, template)


def test_a_model_without_a_template_points_to_completions(tmp_path):
    (write_tokenizer(tmp_path) / "tokenizer_config.json").write_text(json.dumps({}))
    with pytest.raises(RequestError, match="/v1/completions"):
        Tokenizer(tmp_path).render_chat({"messages": []})


def test_a_template_can_be_given_as_text_or_as_a_file(tmp_path):
    (write_tokenizer(tmp_path) / "mine.jinja").write_text("file {{ x }}")
    assert Tokenizer(tmp_path, "text {{ x }}").render_chat({"x": 1}) == "text 1"
    assert Tokenizer(tmp_path, str(tmp_path / "mine.jinja")).render_chat({"x": 1}) == "file 1"
    with pytest.raises(BatonError, match="--chat-template"):
        Tokenizer(tmp_path, str(tmp_path / "missing.jinja"))


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "no Jinja"), ("{{ x }}".encode("utf-16"), "mine.jinja is not UTF-8")]
)
def test_a_template_file_that_cannot_work_stops_the_start(tmp_path, data, words):
    (write_tokenizer(tmp_path) / "mine.jinja").write_bytes(data)
    with pytest.raises(BatonError, match=words):
        Tokenizer(tmp_path, str(tmp_path / "mine.jinja"))
