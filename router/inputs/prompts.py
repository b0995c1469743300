"""Makes checked token ids of a text, a conversation or a client's own ids."""

from collections.abc import Collection
from contextlib import suppress

from baton.checkpoint.template import compile_template
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.packed_ids import PackedIds, max_token_id, pack
from router.api.openai.schemas.conversation import Conversation
from router.inputs.chat_coverage import render_whole
from router.inputs.chat_rewrites import Chat
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT
from router.outputs.parsers.tool_calls import ToolFormat

# Marks where the last message ends in the rendered text. The space shows if a template trims.
_CUT = "BATON_CONTINUES_HERE "


class PromptRenderer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        trusts_templates: bool,
        takes_parts: bool,
        calls: ToolFormat | None = None,
    ) -> None:
        """`calls` is the format of `--tool-call-parser`, for a template that writes no tools."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._trusts_templates = trusts_templates
        self._takes_parts = takes_parts
        self._calls = calls or DEFAULT_TOOL_FORMAT

    def render(self, chat: Conversation) -> str:
        _check(chat)
        continues = chat.continue_final_message
        messages = [message.for_template(self._takes_parts) for message in chat.messages]
        if continues:
            messages[-1] = chat.messages[-1].for_template(self._takes_parts, _CUT)
        for message in messages:
            if "reasoning" in message:  # transformers gives it this name as well
                message["thinking"] = message["reasoning"]
        tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
        variables = {"add_generation_prompt": True, "documents": None} | chat.chat_template_kwargs
        if effort := chat.reasoning_effort:
            variables["reasoning_effort"] = effort
            variables.setdefault("enable_thinking", effort != "none")
        if continues or chat.add_generation_prompt is not None:
            variables["add_generation_prompt"] = bool(chat.add_generation_prompt)

        def fill(each: Chat) -> str:
            given = {"messages": each.messages, "tools": each.tools or None}
            return self._fill(chat, variables | given)

        is_clients = chat.own_template is not None
        text = render_whole(
            Chat(messages, tools), fill, self._calls, is_clients_template=is_clients
        )
        return _up_to_cut(text) if continues else text

    def encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()  # an escape in a call's arguments can spell what JSON's parser refuses
        except UnicodeEncodeError as error:
            raise RequestError(f"{field} holds a lone surrogate", param=field) from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def prompt(
        self, prompt: str | list[int], field: str, add_special_tokens: bool, max_model_len: int
    ) -> PackedIds:
        if isinstance(prompt, str):
            if len(prompt) > max_model_len * self._tokenizer.max_token_chars:  # do not tokenize it
                raise RequestError(
                    f"prompt has {len(prompt):,} characters; "
                    f"--max-model-len is {max_model_len:,} tokens",
                    param=field,
                )
            prompt = self.encode(prompt, field, add_special_tokens)
        if not prompt:
            raise RequestError("prompt is empty", param=field)
        if len(prompt) >= max_model_len:
            raise RequestError(
                f"prompt has {len(prompt):,} tokens; --max-model-len is {max_model_len:,}, "
                "and the answer needs at least one",
                param=field,
            )
        return self.check_ids(prompt, field)

    def check_ids(self, token_ids: Collection[int], field: str) -> PackedIds:
        with suppress(OverflowError):
            if max_token_id(packed := pack(token_ids)) < self._vocab_size:
                return packed
        wrong = next(each for each in token_ids if not 0 <= each < self._vocab_size)
        raise RequestError(
            f"{field} has token id {wrong}; ids go from 0 to {self._vocab_size - 1}", param=field
        )

    def _fill(self, chat: Conversation, variables: dict[str, object]) -> str:
        if not chat.own_template:
            return self._tokenizer.render_chat(variables)
        field, source = chat.own_template
        if not self._trusts_templates:
            raise RequestError(f"{field} needs --trust-request-chat-template", param=field)
        if not isinstance(source, str):
            raise RequestError(f"{field} must be a string", param=field)
        try:  # a body with a template is prepared in a worker, whose budget ends an endless one
            return compile_template(source).render(self._tokenizer.named_tokens | variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"{field} failed: {error}", param=field) from error


def _check(chat: Conversation) -> None:
    if not chat.messages:
        raise RequestError("messages: at least one is required", param="messages")
    for name in ("messages", "tools"):
        if chat.chat_template_kwargs.get(name):
            field = f"chat_template_kwargs.{name}"
            raise RequestError(f"{field} is not read; give {name} in the body itself", param=field)
    if chat.continue_final_message and chat.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true",
            param="continue_final_message",
        )
    last = chat.messages[-1]
    if chat.continue_final_message and (last.tool_calls or last.role == "tool"):
        raise RequestError(
            "the last message has tool_calls or a tool's result, so it cannot be continued",
            param="continue_final_message",
        )


def _up_to_cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT.rstrip())
    if not found:
        raise RequestError(
            "the chat template does not write the last message, so it cannot be continued",
            param="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
