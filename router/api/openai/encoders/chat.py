"""The reply of /v1/chat/completions."""

import secrets
from collections import defaultdict
from collections.abc import Iterable

from baton.core.request import FinishReason
from router.api.json_encoding import Json
from router.api.openai.encoders.base import ResponseEncoder
from router.api.openai.schemas.generation import ChatBody
from router.inputs.processor import InputProcessor
from router.outputs.choice import ChoiceState, OutputDelta
from router.outputs.events import OutputEvent, Reasoning, ToolCallArguments, ToolCallStart
from router.requests.stream import RequestStream


class ChatEncoder(ResponseEncoder[ChatBody]):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: InputProcessor, answer: RequestStream) -> None:
        super().__init__(body, model, answer)
        self._callers: set[ChoiceState] = set()
        self._introduced: set[ChoiceState] = set()  # those whose role has been sent

    def _lead_in(self, choice: ChoiceState) -> bytes:
        """Opens choices in order, and all but the first with only their role.

        OpenAI's client files choices by their arrival, and counts twice the log-probabilities
        that a later one opens with.
        """
        if choice in self._introduced or not choice.index:
            return b""
        so_far = self._answer.choices[: choice.index + 1]
        return b"".join(self._blank(each) for each in so_far if each not in self._introduced)

    def _preface(self, choice: ChoiceState) -> Json:
        return self._about_prompt(choice)

    def _said(self, piece: OutputDelta, is_first: bool) -> Json:
        fields: Json = {"delta" if self._body.stream else "message": self._message(piece, is_first)}
        if self._body.wanted_logprobs is not None:
            fields["logprobs"] = self._scores.for_chat(piece.tokens)
        if piece.finish_reason is FinishReason.STOP and piece.choice in self._callers:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _message(self, piece: OutputDelta, is_first: bool) -> Json:
        body, deltas = self._body, piece.deltas
        # The role rides with the first token: load generators time the first chunk.
        message: Json = {} if piece.choice in self._introduced else {"role": "assistant"}
        self._introduced.add(piece.choice)
        content = piece.text
        if is_first and body.echo and body.messages and body.messages[-1].role == "assistant":
            content = body.messages[-1].text + content
        message["content"] = content
        if reasoning := "".join(d.text for d in deltas if isinstance(d, Reasoning)):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if deltas and (calls := self._calls(deltas)):
            self._callers.add(piece.choice)
            message |= {"content": content or None, "tool_calls": calls}
        if body.return_token_ids:  # where FastDeploy has them
            message["completion_token_ids"] = [token.id for token in piece.tokens]
            if is_first:
                message["prompt_token_ids"] = piece.choice.sequence.request.token_ids
        return message

    def _calls(self, deltas: Iterable[OutputEvent]) -> list[Json]:
        """Only the piece in which a call starts has its id and its name."""
        names: dict[int, str] = {}
        arguments: defaultdict[int, list[str]] = defaultdict(list)
        for delta in deltas:
            match delta:
                case ToolCallStart(index, name):
                    names[index], arguments[index] = name, []
                case ToolCallArguments(index, text):
                    arguments[index].append(text)
        return [
            self._call(index, names.get(index), "".join(texts))
            for index, texts in arguments.items()
            if index == 0 or self._body.parallel_tool_calls
        ]

    def _call(self, index: int, name: str | None, arguments: str) -> Json:
        place: Json = {"index": index} if self._body.stream else {}
        if name is None:
            return {**place, "function": {"arguments": arguments}}
        function = {"name": name, "arguments": arguments}
        call_id = f"call_{secrets.token_hex(12)}"
        return {**place, "id": call_id, "type": "function", "function": function}
