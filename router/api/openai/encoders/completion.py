"""The response of /v1/completions."""

from collections.abc import Container

from router.api.json_encoding import Json
from router.api.openai.encoders.base import OpenAIEncoder
from router.api.openai.encoders.logprobs import TextOffsets
from router.api.openai.schemas.generation import CompletionBody
from router.inputs.request import Prompt
from router.inputs.served_model import ServedModel
from router.outputs.choice import ChoiceState, OutputDelta
from router.requests.stream import RequestStream


class CompletionEncoder(OpenAIEncoder[CompletionBody]):
    """Encodes each choice as plain text, after its prompt if the body asks for `echo`."""

    document_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, stream: RequestStream) -> None:
        super().__init__(body, model, stream)
        self._offsets: dict[ChoiceState, TextOffsets] = {}
        self._skipped: Container[int] = model.special_tokens if body.skip_special_tokens else ()

    def _choice_fields(self, delta: OutputDelta, is_first: bool) -> Json:
        body, choice = self._body, delta.choice
        echo = self._prompt_text(choice) if is_first and body.echo else None
        fields: Json = {"text": echo + delta.text if echo else delta.text}
        if body.logprobs is not None:
            fields["logprobs"] = self._logprobs_field(delta, body.logprobs, echo)
        if body.return_token_ids:
            fields |= self._fastdeploy_fields(delta, is_first)
        return fields | self._prompt_fields(choice) if is_first else fields

    def _logprobs_field(self, delta: OutputDelta, top: int, echo: str | None) -> Json:
        choice = delta.choice
        if choice not in self._offsets:
            self._offsets[choice] = TextOffsets(self._logprobs.token_bytes)
        tracker, prompt, offsets = self._offsets[choice], [], []
        if echo is not None:
            prompt, is_verbatim = self._prompt_tokens(choice), isinstance(self._prompt(choice), str)
            offsets = tracker.echo(prompt, echo, () if is_verbatim else self._skipped)
        offsets += tracker.advance(delta.tokens, self._skipped)
        return self._logprobs.for_completion(prompt + delta.tokens, top, offsets)

    def _prompt(self, choice: ChoiceState) -> Prompt:
        return self._body.prompts[choice.index // self._body.n]

    def _prompt_text(self, choice: ChoiceState) -> str:
        if isinstance(prompt := self._prompt(choice), str):
            return prompt
        token_ids, skip = choice.sequence.request.token_ids, self._body.skip_special_tokens
        return self._model.tokenizer.decode(token_ids, skip_special_tokens=skip)
