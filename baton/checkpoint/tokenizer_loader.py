"""Builds from a checkpoint's files the same tokenizer as transformers' `AutoTokenizer`."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

from baton.checkpoint import files
from baton.checkpoint.tiktoken_file import TIKTOKEN_CLASS, TIKTOKEN_FILE, read_tiktoken
from baton.checkpoint.tokenizer_classes import TokenizerClass, choose_class
from baton.checkpoint.tokenizer_config import (
    CONFIG_FILE,
    STANDARD_NAMES,
    TokenizerConfig,
    TokenizerOptions,
    TokenSpec,
    special_token,
)
from baton.core.errors import BatonError

TOKENIZER_FILE = "tokenizer.json"
_IDEFICS3_TOKENS = ("<fake_token_around_image>", "<image>", "<end_of_utterance>")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_SPLIT_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MISTRAL_FIX_ABOVE_TOKENS = 100_000  # Mistral's smaller vocabularies are split by no pattern


class TokenizerHints(BaseModel):
    """The keys of config.json that affect which tokenizer is built."""

    model_type: str | None = None
    tokenizer_class: str | None = None
    transformers_version: str | None = None
    text_config: files.JsonObject | None = None

    @property
    def has_processor(self) -> bool:
        return self.model_type == "idefics3"

    @property
    def is_wrapper(self) -> bool:
        """Whether the language model is inside a vision model, whose processor has the template."""
        return self.text_config is not None


def read_tokenizer_hints(folder: Path) -> TokenizerHints:
    return files.read(TokenizerHints, folder / "config.json", if_missing="{}")


def load_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer, and its special tokens by the names that templates know."""
    config, model = TokenizerConfig.read(folder), read_tokenizer_hints(folder)
    options = config.options
    if options.tokenizer_class == TIKTOKEN_CLASS:
        backend = read_tiktoken(folder / TIKTOKEN_FILE, options.added_tokens_decoder or {})
        return backend, {name: token.content for name, token in _named_tokens(config, {}).items()}
    backend, is_byte_level = _read(folder / TOKENIZER_FILE)
    tokenizer_cls = choose_class(
        options.tokenizer_class or model.tokenizer_class,
        model.model_type,
        has_own_code=options.has_own_code,
        is_byte_level=is_byte_level,
    )
    named = _named_tokens(config, tokenizer_cls.default_tokens if tokenizer_cls else {})
    names = {name: token.content for name, token in named.items()}
    listed = _listed_tokens(backend, config)
    if tokenizer_cls:
        backend = _rebuild(backend, tokenizer_cls, options, names)
    _add_tokens(backend, listed, [*named.values()], config.extra)
    if tokenizer_cls:
        _finalize(backend, tokenizer_cls, names, config.extra)
    if model.has_processor:  # transformers' processor adds these
        backend.add_special_tokens(list(_IDEFICS3_TOKENS))
    if options.fix_mistral_regex:
        _fix_mistral_regex(backend, model)
    _check_clean_up(backend, options)
    backend.encode_special_tokens = bool(options.split_special_tokens)
    # Some files ask for these, which would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend, names


def _read(path: Path) -> tuple[Tokenizer, bool]:
    """Returns the stored tokenizer, and whether its tokens are made of bytes."""
    if not path.exists():
        raise BatonError(f"{path.parent} has no {path.name}")
    try:
        data = path.read_bytes()
        return Tokenizer.from_buffer(data), b'"ByteLevel"' in data
    except Exception as error:  # the library raises nothing narrower
        raise BatonError(f"cannot read {path}: {error}") from error


def _named_tokens(config: TokenizerConfig, defaults: Mapping[str, str]) -> dict[str, TokenSpec]:
    tokens = (
        dict[str, TokenSpec | None].fromkeys(STANDARD_NAMES)
        | {name: special_token(text) for name, text in defaults.items()}
        | config.named
    )
    return {name: token for name, token in tokens.items() if token}


def _listed_tokens(stored: Tokenizer, config: TokenizerConfig) -> list[TokenSpec]:
    """Returns the added tokens that the files list, in the order of their ids."""
    listed = config.options.added_tokens_decoder
    if listed is None:
        added = stored.get_added_tokens_decoder()
        listed = config.legacy_added | {at: _spec_of(token) for at, token in added.items()}
    return [listed[token_id] for token_id in sorted(listed)]


def _spec_of(token: AddedToken) -> TokenSpec:
    return TokenSpec.model_validate(token, from_attributes=True)


def _rebuild(
    stored: Tokenizer,
    tokenizer_cls: TokenizerClass,
    options: TokenizerOptions,
    names: Mapping[str, str],
) -> Tokenizer:
    """Returns a tokenizer with the stored vocabulary, the class's pipeline and no added tokens."""
    model = stored.model
    if not isinstance(model, models.BPE):
        raise BatonError(
            f"{CONFIG_FILE}: the model's tokenizer_class needs BPE, but {TOKENIZER_FILE} has "
            f"{type(model).__name__}"
        )
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.unk_token = names.get("unk_token") if tokenizer_cls.has_unknown_token else None
    model.byte_fallback = model.fuse_unk = tokenizer_cls.has_byte_fallback
    model.ignore_merges = False
    backend = Tokenizer(model)
    tokenizer_cls.set_pipeline(backend, options)
    if tokenizer_cls.post_processor == "stored":
        backend.post_processor = stored.post_processor
    return backend


def _add_tokens(
    backend: Tokenizer, listed: list[TokenSpec], named: list[TokenSpec], extra: list[TokenSpec]
) -> None:
    """Adds what the tokenizer lacks or has with other flags. A new token takes the next free id."""
    present = {_spec_of(token) for token in backend.get_added_tokens_decoder().values()}
    known = {token.content for token in (*present, *listed)}
    changed = [token for token in listed if _spec_of(token.for_backend()) not in present]
    missing = [token for token in (*named, *extra) if token.content not in known]
    special = {token.content for token in named}
    backend.add_tokens(
        [each.for_backend(make_special=each.content in special) for each in (*changed, *missing)]
    )


def _finalize(
    backend: Tokenizer,
    tokenizer_cls: TokenizerClass,
    names: Mapping[str, str],
    extra: list[TokenSpec],
) -> None:
    """Applies the steps that a tokenizer class takes once the added tokens have their ids."""
    if tokenizer_cls.resets_special_tokens:
        texts = [*names.values(), *(token.content for token in extra)]
        backend.add_tokens([special_token(text).for_backend() for text in texts])
    if tokenizer_cls.post_processor == "bos" and (bos := names.get("bos_token")):
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )


def _fix_mistral_regex(backend: Tokenizer, model: TokenizerHints) -> None:
    """Replaces the split pattern that Mistral's checkpoints had before transformers 5."""
    is_old = (model.transformers_version or "4").partition(".")[0] in ("2", "3", "4")
    is_large = backend.get_vocab_size() > _MISTRAL_FIX_ABOVE_TOKENS
    is_mistral = model.model_type in ("mistral", "mistral3", "ministral")
    if not (is_mistral and is_old and is_large and backend.pre_tokenizer):
        return
    if not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        raise BatonError(
            f"{CONFIG_FILE}: fix_mistral_regex is set, but {TOKENIZER_FILE} has no pattern to fix"
        )
    backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_MISTRAL_SPLIT_PATTERN), "isolated")


def _check_clean_up(backend: Tokenizer, options: TokenizerOptions) -> None:
    """Refuses the removal of spaces before punctuation. For BPE, transformers skips it too."""
    is_forced = options.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    is_bpe = isinstance(backend.model, models.BPE)
    if options.clean_up_tokenization_spaces and (is_forced or not is_bpe):
        raise BatonError(
            f"{CONFIG_FILE}: clean_up_tokenization_spaces is true, which Baton does not "
            "implement; set it to false"
        )
