"""`baton chat`: talks to an OpenAI-compatible server from a terminal."""

import asyncio
import json
import re
import sys
from contextlib import suppress

import typer

from baton.core.errors import BatonError
from baton_cli.api_client import CHAT_COMPLETIONS, ApiClient, ApiError, ChatDelta
from baton_cli.flags import ServerSettings

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def chat(server: ServerSettings, system: str | None) -> None:
    """Chats interactively on a terminal, or else answers the one question on standard input."""
    try:
        conversation = _Conversation(server, system)
        if sys.stdin.isatty():
            _converse(conversation)
        elif question := sys.stdin.buffer.read().decode(errors="replace").strip():
            conversation.ask(question)
        else:
            raise BatonError("standard input is empty; pipe a question in, or use a terminal")
    except ApiError as error:  # it may quote the server
        raise BatonError(_printable(str(error))) from error


def _converse(conversation: "_Conversation") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)

    _note(f"Chatting with {conversation.model}. Ctrl-C ends an answer, and Ctrl-D the chat.")
    while True:
        try:
            if question := input("> ").strip():
                conversation.ask(question)
        except KeyboardInterrupt:
            typer.echo()
        except BatonError as error:
            _note(f"baton: {error}")
        except EOFError:
            typer.echo()
            return


class _Conversation:
    """The messages so far, which are sent again with each question."""

    def __init__(self, server: ServerSettings, system: str | None) -> None:
        self._server = server
        self._messages = [{"role": "system", "content": system}] if system else []
        self.model = asyncio.run(self._model_name())

    def ask(self, question: str) -> None:
        """Shows the answer as it comes. What was shown is remembered, even if it was cut short."""
        messages = [*self._messages, {"role": "user", "content": question}]
        screen = _Screen()
        try:
            finish_reason = asyncio.run(self._stream(messages, screen))
        finally:
            screen.end_line()
            if screen.answer:
                self._messages = [*messages, {"role": "assistant", "content": screen.answer}]
        if finish_reason == "length":
            _note("The answer reached the server's limit on length.")

    async def _model_name(self) -> str:
        async with ApiClient(self._server) as client:
            return await client.model_name()

    async def _stream(self, messages: list[dict[str, str]], screen: "_Screen") -> str:
        """Shows the answer's chunks, and returns its finish reason."""
        body = json.dumps({"model": self.model, "messages": messages, "stream": True}).encode()
        async with (
            ApiClient(self._server) as client,
            client.stream(CHAT_COMPLETIONS, body) as chunks,
        ):
            async for chunk in chunks:
                for choice in chunk.choices or ():
                    screen.show(choice.delta or ChatDelta())
                    if choice.finish_reason:
                        return choice.finish_reason
        raise BatonError("the server hung up before the answer's end")


class _Screen:
    """Prints one answer. Reasoning goes to standard error, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self.answer = ""
        self._is_reasoning = False

    def show(self, delta: ChatDelta) -> None:
        if reasoning := delta.reasoning or delta.reasoning_content:
            self._is_reasoning = True
            typer.secho(_printable(reasoning), nl=False, err=True, dim=True)
        if delta.content:
            self._end_reasoning()
            self.answer += delta.content
            typer.echo(_printable(delta.content), nl=False)

    def end_line(self) -> None:
        self._end_reasoning()
        if self.answer:
            typer.echo()

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            typer.echo("\n", err=True)


def _note(text: str) -> None:
    typer.secho(_printable(text), err=True, fg="yellow")


def _printable(text: str) -> str:
    """Replaces the control characters that a terminal would act on."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))
