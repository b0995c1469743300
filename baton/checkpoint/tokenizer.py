"""A model's tokenizer and chat template, read without transformers, which would load torch."""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path

from baton.checkpoint.byte_level import BYTE_CHARACTERS
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.template import compile_template
from baton.checkpoint.template_files import given_template, stored_templates
from baton.checkpoint.tokenizer_loader import load_tokenizer
from baton.core.errors import RequestError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTES = {character: byte for byte, character in BYTE_CHARACTERS.items()}


def tokenizer_digest(folder: Path) -> str:
    """Returns a digest of the tokenizer as built from all its files, without the chat template."""
    backend, _ = load_tokenizer(folder)
    return sha256(backend.to_str().encode()).hexdigest()


class Tokenizer:
    """Converts between text and token ids, and renders chat templates."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """Loads the folder's tokenizer. `chat_template`, a path or a template, replaces its own."""
        self.backend, self.named_tokens = load_tokenizer(folder)
        self.max_token_chars = max(map(len, self.backend.get_vocab()))
        eos = self.named_tokens.get("eos_token")
        self.eos_token_id: int | None = self.backend.token_to_id(eos) if eos else None
        given = chat_template and {"default": given_template(chat_template)}
        sources = given or stored_templates(folder)
        self.template_source = "\n".join(sources.values())
        self._templates = {name: compile_template(source) for name, source in sources.items()}

    def all_eos_token_ids(self, config: ModelConfig) -> tuple[int, ...]:
        """Returns every token that ends an answer, from the tokenizer and the configs."""
        ends = {*config.eos_token_ids, self.eos_token_id}
        return tuple(
            sorted(end for end in ends if end is not None and 0 <= end < config.vocab_size)
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes in the middle of a text. They may be part of a character."""
        alone = self.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in alone and (name := self.backend.id_to_token(token_id)):
            if byte := _FALLBACK_BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
            if _BYTES.keys() >= set(name):
                return bytes(_BYTES[character] for character in name)
        twice = self.decode([token_id] * 2, skip_special_tokens=False)
        return twice[len(alone) :].encode()  # some tokenizers drop a text's first space

    def special_tokens(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}

    def render_chat(self, variables: Mapping[str, object]) -> str:
        """Renders the chat template with `messages` and whatever else is in `variables`."""
        for_tools = self._templates.get("tool_use") if variables.get("tools") else None
        template = for_tools or self._templates.get("default")
        if template is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or set --chat-template",
                param="messages",
            )
        try:
            return template.render({**self.named_tokens, **variables})
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the model's chat template refused the messages: {error}", param="messages"
            ) from error
