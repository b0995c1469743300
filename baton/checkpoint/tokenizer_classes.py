"""The tokenizer classes of transformers that replace the pipeline in tokenizer.json.

Such a class keeps the file's vocabulary, merges and post-processor. It brings its own normalizer,
pre-tokenizer and decoder, and defaults for the special tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from baton.checkpoint.tokenizer_config import CONFIG_FILE, TokenizerOptions
from baton.core.errors import BatonError

_QWEN2_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_SPLIT_PATTERN = (  # combining marks stay with their letters
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# For these model types, and those with a plain class, transformers distrusts the declared class.
_OVERRULING_MODEL_TYPES = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
# These use tokenizer.json as it is.
_PLAIN_CLASSES = ("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")
_PLAIN_MODEL_TYPES = """
    aria beam bigbird_pegasus flex_olmo fuyu glm glm4 glm4v got_ocr2 gpt_bigcode
    granitemoeshared hyperclovax internlm3 iquestcoder jamba kosmos-2 llava llava_next
    mimo_v2_flash minicpm3 minicpm_ocr minicpmv4_6 minicpmv4_7 ministral3 mistral_large4
    modernbert-decoder molmo2 nemotron olmo2 olmo3 olmo_hybrid paddleocr_vl persimmon phi3 phimoe
    smolvlm stablelm vipllava xlm-roberta-xl
"""
# The class that transformers registers for a `model_type`. Other supported types have none.
_REGISTERED = {
    **dict.fromkeys(("ernie4_5", "ernie4_5_moe", "granite", "granitemoe"), "TokenizersBackend"),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm4v_moe", "minimax_m2"), "TokenizersBackend"),
    **dict.fromkeys(("mistral", "ministral", "mistral3", "mixtral"), "TokenizersBackend"),
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_next": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("granitemoehybrid", "kimi_linear"), "TokenizersBackend"),
    # These run through transformers.
    **dict.fromkeys(_PLAIN_MODEL_TYPES.split(), "TokenizersBackend"),
    **dict.fromkeys(("aya_vision", "cohere", "cohere2"), "CohereTokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3n", "gemma3n_text"), "GemmaTokenizer"),
    **dict.fromkeys(("codegen", "emu3", "gpt2", "gptj", "jais2"), "GPT2Tokenizer"),
    **dict.fromkeys(("opt", "phi", "starcoder2"), "GPT2Tokenizer"),
    **dict.fromkeys(("gpt_neox", "olmo", "olmoe"), "GPTNeoXTokenizer"),
    **dict.fromkeys(("internvl", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
}


@dataclass(frozen=True)
class TokenizerClass:
    """What one of transformers' tokenizer classes, such as `LlamaTokenizer`, sets up."""

    set_pipeline: Callable[[Tokenizer, TokenizerOptions], None]
    default_tokens: Mapping[str, str]
    has_byte_fallback: bool = False
    has_unknown_token: bool = False  # or else a character that has no token is left out
    post_processor: Literal["stored", "bos", "none"] = "stored"
    resets_special_tokens: bool = False  # they lose flags such as `lstrip`


def _metaspace_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _set_metaspace(backend: Tokenizer, prepend_scheme: str, *, strips: bool) -> None:
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme, split=False)
    steps = _metaspace_decoders()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips else steps)


def _llama(backend: Tokenizer, options: TokenizerOptions) -> None:
    if options.add_prefix_space is False:
        _set_metaspace(backend, "never", strips=False)
    else:
        _set_metaspace(backend, "always" if options.legacy else "first", strips=True)


def _code_llama(backend: Tokenizer, options: TokenizerOptions) -> None:
    _set_metaspace(backend, "never" if options.add_prefix_space is False else "first", strips=True)


def _cohere(backend: Tokenizer, options: TokenizerOptions) -> None:
    to_bytes = pre_tokenizers.ByteLevel(bool(options.add_prefix_space))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), to_bytes])
    backend.decoder = decoders.ByteLevel()


def _gemma(backend: Tokenizer, options: TokenizerOptions) -> None:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = decoders.Sequence(_metaspace_decoders())


def _gpt2(backend: Tokenizer, options: TokenizerOptions) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(options.add_prefix_space))
    backend.decoder = decoders.ByteLevel()


def _gpt_neox(backend: Tokenizer, options: TokenizerOptions) -> None:
    _gpt2(backend, options)
    backend.normalizer = normalizers.NFC()


def _qwen(pattern: str, backend: Tokenizer, options: TokenizerOptions) -> None:
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(bool(options.add_prefix_space), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()


_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_COHERE_TOKENS = {
    **{f"{name}_token": f"<{name.upper()}>" for name in ("unk", "pad", "cls", "sep")},
    **{f"{name}_token": f"<{name.upper()}_TOKEN>" for name in ("bos", "mask")},
    "eos_token": "<|END_OF_TURN_TOKEN|>",
}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN2_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS, has_byte_fallback=True),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama,
        _LLAMA_TOKENS | _INFILLING_TOKENS,
        has_byte_fallback=True,
        has_unknown_token=True,
        post_processor="bos",
    ),
    "CodeGenTokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS),
    "CohereTokenizer": TokenizerClass(_cohere, _COHERE_TOKENS),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _GEMMA_TOKENS, has_byte_fallback=True, has_unknown_token=True
    ),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        _gpt_neox, _GPT2_TOKENS | {"pad_token": "<|padding|>"}, post_processor="none"
    ),
    "Qwen2Tokenizer": TokenizerClass(
        partial(_qwen, _QWEN2_SPLIT_PATTERN), _QWEN2_TOKENS, resets_special_tokens=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, _QWEN3_5_SPLIT_PATTERN), _QWEN2_TOKENS),
}


def choose_class(
    declared: str | None, model_type: str | None, *, has_own_code: bool, is_byte_level: bool
) -> TokenizerClass | None:
    """Returns the class that `AutoTokenizer` takes, or None if that leaves the pipeline alone."""
    registered = _REGISTERED.get(model_type or "")
    name = (declared or registered or _PLAIN_CLASSES[0]).removesuffix("Fast")
    is_overruled = model_type in _OVERRULING_MODEL_TYPES or registered in _PLAIN_CLASSES
    if registered and is_overruled and not (has_own_code and name in (*_CLASSES, *_PLAIN_CLASSES)):
        name = registered
    if name in _PLAIN_CLASSES or (name == "LlamaTokenizer" and is_byte_level):
        return None
    if name not in _CLASSES:
        raise BatonError(
            f"{CONFIG_FILE}: tokenizer_class is {declared!r}, which Baton does not implement; "
            f"if tokenizer.json is right as it is, set it to {_PLAIN_CLASSES[0]!r}"
        )
    return _CLASSES[name]
