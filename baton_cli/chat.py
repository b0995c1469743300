"""`baton chat`: talks to an OpenAI-compatible server from a terminal."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
import typer
from pydantic import BaseModel, Field, ValidationError

from baton.core.errors import BatonError
from baton_cli.flags import ServerSettings

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=900)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


class _Delta(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _Error(BaseModel):
    message: str


class _Event(BaseModel):
    choices: list[_Choice] = []
    error: _Error | None = None


def chat(server: ServerSettings, system: str | None) -> None:
    conversation = _Conversation(server, system)
    if sys.stdin.isatty():
        _converse(conversation)
    elif question := sys.stdin.buffer.read().decode(errors="replace").strip():
        conversation.ask(question)
    else:
        raise BatonError("standard input is empty; pipe a question in, or use a terminal")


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
    def __init__(self, server: ServerSettings, system: str | None) -> None:
        url = server.url if "://" in server.url else f"http://{server.url}"
        self._api = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        self._messages = [{"role": "system", "content": system}] if system else []
        self.model = server.served_model_name or asyncio.run(self._first_model())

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

    async def _first_model(self) -> str:
        async with self._request("GET", "models") as response:
            return _Models.model_validate_json(await response.read()).data[0].id

    async def _stream(self, messages: list[dict[str, str]], screen: "_Screen") -> str:
        body = {"model": self.model, "messages": messages, "stream": True}
        async with self._request("POST", "chat/completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = _Event.model_validate_json(line[5:])
                if event.error:
                    raise BatonError(f"the answer failed: {_printable(event.error.message)}")
                for choice in event.choices:
                    screen.show(choice.delta)
                    if choice.finish_reason:
                        return choice.finish_reason
        raise BatonError("the server hung up before the answer's end")

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._api}/{route}"
        try:
            async with aiohttp.request(
                method, url, json=body, headers=self._headers, timeout=_TIMEOUT
            ) as response:
                if response.status != 200:
                    reason = _reason(await response.text(errors="replace"))
                    hint = "; check --api-key" if response.status == 401 else ""
                    raise BatonError(f"{url} answered {response.status}: {reason}{hint}")
                yield response
        except ValidationError as error:
            raise BatonError(f"{url} does not answer as OpenAI's API does; check --url") from error
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise BatonError(
                f"cannot talk to {url} ({_printable(str(error))}); check --url and the server"
            ) from error


class _Screen:
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self.answer = ""
        self._is_reasoning = False

    def show(self, delta: _Delta) -> None:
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


def _reason(body: str) -> str:
    with suppress(ValidationError):
        if error := _Event.model_validate_json(body).error:
            return _printable(error.message)
    return _printable(body[:300])


def _note(text: str) -> None:
    typer.secho(_printable(text), err=True, fg="yellow")


def _printable(text: str) -> str:
    """Without the characters that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))
