"""The bodies of vLLM's /tokenize and /detokenize."""

from collections.abc import Sequence

from baton.core.errors import RequestError
from router.api.body import LocalBody
from router.api.json_encoding import encode
from router.api.openai.schemas.common import TokenIds
from router.api.openai.schemas.conversation import ChatFields
from router.inputs.processor import InputProcessor
from router.inputs.request import InputRequest


class TokenizeBody(LocalBody, ChatFields):
    """A request for the token ids of a prompt or a conversation."""

    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default true for a prompt, and false for messages
    return_token_strs: bool = False

    def to_request(self) -> InputRequest:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("give one of prompt and messages", param="prompt")
        add_special_tokens = self.add_special_tokens
        return InputRequest(
            model=self.model,
            prompts=() if self.prompt is None else [self.prompt],
            conversation=self.to_conversation() if self.messages else None,
            add_special_tokens=not self.messages
            if add_special_tokens is None
            else add_special_tokens,
            cache_salt=self.cache_salt,
        )

    def respond(
        self, processor: InputProcessor, max_model_len: int, downloads: Sequence[bytes] = ()
    ) -> bytes:
        tokens = processor.tokenize(self.to_request(), max_model_len, downloads)
        to_string = processor.model.tokenizer.backend.id_to_token
        strings = [to_string(token_id) for token_id in tokens] if self.return_token_strs else None
        fields = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}
        return encode(fields | {"token_strs": strings})


class DetokenizeBody(LocalBody):
    """A request for the text of some token ids."""

    tokens: TokenIds
    skip_special_tokens: bool = False

    def to_request(self) -> InputRequest:
        return InputRequest(model=self.model, prompts=[self.tokens], prompts_field="tokens")

    def respond(
        self, processor: InputProcessor, max_model_len: int, downloads: Sequence[bytes] = ()
    ) -> bytes:
        processor.model.check_name(self.model)
        if len(self.tokens) > max_model_len:
            reason = f"tokens has {len(self.tokens):,} ids; --max-model-len is {max_model_len:,}"
            raise RequestError(reason, param="tokens")
        text = processor.detokenize(self.tokens, "tokens", self.skip_special_tokens)
        return encode({"prompt": text})
