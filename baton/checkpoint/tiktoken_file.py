"""Builds Kimi's tokenizer from its tiktoken.model, without the code that comes with it.

The file only ranks byte strings. The pattern that splits text, and the number of special tokens,
are constants of the checkpoint's class `TikTokenTokenizer`, and so are repeated here.
"""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from baton.checkpoint import files
from baton.checkpoint.byte_level import BYTE_CHARACTERS
from baton.checkpoint.tokenizer_config import TokenSpec, special_token
from baton.core.errors import BatonError

TIKTOKEN_FILE = "tiktoken.model"
TIKTOKEN_CLASS = "TikTokenTokenizer"

_SPECIAL_TOKENS = 256  # after the ranked ones
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tiktoken(path: Path, added: Mapping[int, TokenSpec]) -> Tokenizer:
    """Returns the tokenizer. `added` has the special tokens that have names, by their ids."""
    vocab = _read_ranks(path)
    # tiktoken joins whichever two neighbours make the token of the lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(_SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    ids = range(len(vocab), len(vocab) + _SPECIAL_TOKENS)
    specials = (added.get(at) or special_token(f"<|reserved_token_{at}|>") for at in ids)
    backend.add_tokens([token.for_backend() for token in specials])
    return backend


def _read_ranks(path: Path) -> dict[str, int]:
    """Returns each token's rank, which is its id, by its name in a byte-level vocabulary."""
    lines = (line.split() for line in files.read_text(path).splitlines() if line)
    try:
        return {
            b64decode(token, validate=True).decode("latin-1").translate(BYTE_CHARACTERS): int(rank)
            for token, rank in lines
        }
    except ValueError as error:
        raise BatonError(f"{path} must have a token in base64 and its rank on each line") from error
