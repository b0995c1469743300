"""The response of /v1/chat/completions."""

import secrets
from collections import defaultdict
from collections.abc import Iterable

from baton.core.request import FinishReason
from router.api.json_encoding import Json
from router.api.openai.encoders.base import OpenAIEncoder
from router.api.openai.schemas.generation import ChatBody
from router.inputs.served_model import ServedModel
from router.outputs.choice import ChoiceState, OutputDelta
from router.outputs.events import Content, OutputEvent, Reasoning, ToolCallArguments, ToolCallStart
from router.requests.stream import RequestStream


class ChatEncoder(OpenAIEncoder[ChatBody]):
    """Encodes each choice as an assistant's message, with its reasoning and tool calls."""

    document_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, stream: RequestStream) -> None:
        super().__init__(body, model, stream)
        self._with_tool_calls: set[ChoiceState] = set()
        self._role_sent: set[ChoiceState] = set()

    def _events_before(self, choice: ChoiceState) -> bytes:
        """Opens the choices in order, and all but the first with a chunk that has only the role.

        OpenAI's client numbers choices by their arrival. It also counts twice any
        log-probabilities in the first chunk of a later choice.
        """
        if choice in self._role_sent or not choice.index:
            return b""
        earlier = self._stream.choices[: choice.index + 1]
        return b"".join(self._empty_event(each) for each in earlier if each not in self._role_sent)

    def _top_level_fields(self, choice: ChoiceState) -> Json:
        return self._prompt_fields(choice)

    def _choice_fields(self, delta: OutputDelta, is_first: bool) -> Json:
        fields: Json = {"delta" if self._body.stream else "message": self._message(delta, is_first)}
        if self._body.wanted_logprobs is not None:
            fields["logprobs"] = self._logprobs.for_chat(delta.tokens)
        if delta.finish_reason is FinishReason.STOP and delta.choice in self._with_tool_calls:
            fields["finish_reason"] = "function_call" if self._body.functions else "tool_calls"
        return fields

    def _message(self, delta: OutputDelta, is_first: bool) -> Json:
        body, events = self._body, delta.events
        # The role goes with the first token, because load generators time the first chunk.
        message: Json = {} if delta.choice in self._role_sent else {"role": "assistant"}
        self._role_sent.add(delta.choice)
        content = "".join(e.text for e in events if isinstance(e, Content)) + delta.text
        message["content"] = content = body.echoed + content if is_first else content
        if reasoning := "".join(e.text for e in events if isinstance(e, Reasoning)):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if events and (calls := self._tool_calls(events)):
            self._with_tool_calls.add(delta.choice)
            message["content"] = content or None
            if body.functions:
                message["function_call"] = calls[0]["function"]
            else:
                message["tool_calls"] = calls
        if body.return_token_ids:
            message |= self._fastdeploy_fields(delta, is_first)
        return message

    def _tool_calls(self, events: Iterable[OutputEvent]) -> list[Json]:
        """Returns the calls in these events. A call has its id and name only where it starts."""
        names: dict[int, str] = {}
        arguments: defaultdict[int, list[str]] = defaultdict(list)
        for event in events:
            match event:
                case ToolCallStart(index, name):
                    names[index], arguments[index] = name, []
                case ToolCallArguments(index, text):
                    arguments[index].append(text)
        return [
            self._tool_call(index, names.get(index), "".join(texts))
            for index, texts in arguments.items()
            if index == 0 or self._body.allows_several_calls
        ]

    def _tool_call(self, index: int, name: str | None, arguments: str) -> Json:
        position: Json = {"index": index} if self._body.stream else {}
        if name is None:
            return {**position, "function": {"arguments": arguments}}
        function = {"name": name, "arguments": arguments}
        call_id = f"call_{secrets.token_hex(12)}"
        return {**position, "id": call_id, "type": "function", "function": function}
