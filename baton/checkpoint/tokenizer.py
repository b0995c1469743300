"""A model's tokenizer and chat template, read without transformers, which would load torch."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from baton.checkpoint import files
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError, RequestError


class _AddedToken(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Config(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise BatonError(f"{folder} has no tokenizer.json")
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise BatonError(f"cannot read {path}: {error}") from error
        # Some files ask for these, which would silently change a prompt.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.longest_token = max(map(len, self.backend.get_vocab()))  # in characters, at most

        config = files.read(_Config, folder / "tokenizer_config.json", if_missing="{}")
        self._special_tokens = {
            name: token if isinstance(token, str) else token.content
            for name, token in config
            if name.endswith("_token") and token
        }
        eos = self._special_tokens.get("eos_token")
        self.eos_token_id: int | None = self.backend.token_to_id(eos) if eos else None
        source = _template_source(folder, config)
        self._template = _compile(source) if source else None

    def end_ids(self, config: ModelConfig) -> tuple[int, ...]:
        """Every token that ends an answer: the tokenizer's and the configs' together."""
        ends = {*config.eos_token_ids, self.eos_token_id}
        return tuple(
            sorted(end for end in ends if end is not None and 0 <= end < config.vocab_size)
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form lets go of the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def render_chat(self, messages: Sequence[Mapping[str, object]]) -> str:
        if self._template is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions", param="messages"
            )
        try:
            return self._template.render(
                messages=messages, tools=None, add_generation_prompt=True, **self._special_tokens
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(
                f"the model's chat template refused the messages: {error}", param="messages"
            ) from error


def _template_source(folder: Path, config: _Config) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    if isinstance(config.chat_template, list):
        return next((t.template for t in config.chat_template if t.name == "default"), None)
    return config.chat_template


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that chat templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise BatonError(f"the chat template is broken at line {error.lineno}: {error}") from error
