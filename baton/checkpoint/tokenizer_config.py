"""Reads the files beside tokenizer.json that add tokens to it, name them, or set its options."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue
from tokenizers import AddedToken

from baton.checkpoint import files
from baton.checkpoint.files import JsonObject

CONFIG_FILE = "tokenizer_config.json"
# These two count only where tokenizer_config.json has no `added_tokens_decoder`.
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
# transformers adds missing tokens in this order, which decides their ids.
STANDARD_NAMES = [f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class TokenSpec(BaseModel):
    """An added token and its flags, as the tokenizer's files store it."""

    model_config = ConfigDict(frozen=True)

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # by default, unless it is special
    special: bool = False

    def for_backend(self, *, make_special: bool = False) -> AddedToken:
        special = self.special or make_special
        normalized = not special if self.normalized is None else self.normalized
        return AddedToken(
            self.content,
            single_word=self.single_word,
            lstrip=self.lstrip,
            rstrip=self.rstrip,
            normalized=normalized,
            special=special,
        )


_Tokens = list[str | TokenSpec]


class TokenizerOptions(BaseModel):
    """The options in tokenizer_config.json.

    An option that Baton does not implement is typed so that only its harmless value is accepted.
    `add_bos_token` and `add_eos_token` are absent: transformers ignores them with tokenizer.json.
    """

    tokenizer_class: str | None = None
    auto_map: JsonValue = None
    add_prefix_space: bool | None = None
    legacy: bool | None = False
    split_special_tokens: bool | None = False
    fix_mistral_regex: bool | None = False
    clean_up_tokenization_spaces: bool | None = False
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output: bool | None = False
    sanitize_control_tokens: Literal[False] | None = False
    fast_tokenizer_files: None = None
    added_tokens_decoder: dict[int, TokenSpec] | None = None

    @property
    def has_own_code(self) -> bool:
        auto_map = self.auto_map
        return bool(auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map)


class _Extras(BaseModel):
    extra_special_tokens: _Tokens | dict[str, str | TokenSpec] | None = None
    additional_special_tokens: _Tokens | None = None


@dataclass(frozen=True)
class TokenizerConfig:
    """The options and special tokens from all of a tokenizer's files but tokenizer.json."""

    options: TokenizerOptions
    named: dict[str, TokenSpec | None]  # None turns off the default of the tokenizer's class
    extra: list[TokenSpec]  # special tokens that have no name
    legacy_added: dict[int, TokenSpec]  # those of added_tokens.json

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = files.read(JsonObject, folder / CONFIG_FILE, if_missing="{}")
        options = files.parse(TokenizerOptions, json.dumps(stored), CONFIG_FILE)
        named, extra = _special_tokens(stored, CONFIG_FILE)
        if options.added_tokens_decoder is not None:
            return cls(options, named, extra, {})
        stored = files.read(JsonObject, folder / SPECIAL_TOKENS_FILE, if_missing="{}")
        more_named, more_extra = _special_tokens(stored, SPECIAL_TOKENS_FILE)
        named |= more_named
        if stored.get("extra_special_tokens"):
            extra += more_extra
        special = {each.content for each in (*map(named.get, STANDARD_NAMES), *extra) if each}
        ids = files.read(dict[str, int], folder / ADDED_TOKENS_FILE, if_missing="{}")
        added = {ids[text]: TokenSpec(content=text, special=text in special) for text in ids}
        return cls(options, named, extra or more_extra, added)


def special_token(token: str | TokenSpec) -> TokenSpec:
    return TokenSpec(content=token, special=True) if isinstance(token, str) else token


def _special_tokens(
    stored: JsonObject, source: str
) -> tuple[dict[str, TokenSpec | None], list[TokenSpec]]:
    """Returns a file's named special tokens, and its others."""
    entries = {
        key: value
        for key, value in stored.items()
        if key.endswith("_token") and isinstance(value, str | dict | None)
    }
    named = files.parse(dict[str, str | TokenSpec | None], json.dumps(entries), source)
    extras = files.parse(_Extras, json.dumps(stored), source)
    extra = extras.extra_special_tokens
    if isinstance(extra, dict):
        named, extra = {**named, **extra}, None
    return (
        {name: special_token(token) if token else None for name, token in named.items()},
        [special_token(token) for token in extra or extras.additional_special_tokens or ()],
    )
