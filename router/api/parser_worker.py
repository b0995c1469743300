"""Turns a body into a submission or a reply, in the router or in one of its worker processes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from pkgutil import resolve_name

from msgspec import Struct

from baton.checkpoint.config import ModelConfig
from baton.core.errors import RequestError
from baton.core.settings import RouterSettings
from baton.sandbox.fork_server import set_current_field
from baton.sandbox.process import ForkServer
from router.api.body import Body, QueuedBody
from router.api.json_encoding import encode
from router.api.openai.schemas.conversation import Conversation
from router.api.openai.schemas.generation import ChatBody, CompletionBody
from router.api.openai.schemas.reading import DetokenizeBody, EmbeddingBody, TokenizeBody
from router.inputs.media.links import MediaLink, to_download
from router.inputs.media.resolver import ResolvedMedia
from router.inputs.processor import InputProcessor
from router.requests.stream import PreparedRequest

_PROMPT_FILES = ("tokenizer", "_tokens", "template", "processor")  # in the names of those files


class Prepared(Struct, tag=True):
    submission: PreparedRequest | None
    json: bytes  # the fields of the body that its reply needs; with no submission, the reply


class Downloads(Struct, tag=True):
    """The router has to fetch these first. A worker opens no connection and no client's file."""

    links: list[MediaLink]


class ParserWorker:
    """The handler of the router's workers. What it returns is bounded, whatever the body held."""

    def __init__(
        self, root: str, config: ModelConfig, settings: RouterSettings, digest: str
    ) -> None:
        self._model = InputProcessor(root, config, settings)
        self._model.grammars.load()
        self._model.attacher.load_decoders()
        if _prompt_files_digest(config, settings) != digest:
            raise SystemExit(
                f"the tokenizer's files in {config.folder}, or the chat template, have changed "
                "since the router started; restart it"
            )

    def check(self, kind: str, data: bytes) -> bytes:
        """The body without the fields that it does not declare."""
        body: Body = resolve_name(kind).parse(data)
        declared = body.model_fields_set & type(body).model_fields.keys()
        return body.model_dump_json(include=declared).encode()

    def prepare(
        self, kind: str, data: bytes, max_len: int, files: list[bytes]
    ) -> Prepared | Downloads:
        model, body, attachments = self._model, resolve_name(kind).parse(data), []
        if isinstance(body, Body) and isinstance(body, Conversation) and (links := body.links):
            model.attacher.check_supported(links[0])
            if not files and (remote := to_download(links)):
                return Downloads(remote)
            attachments = model.attacher.load(links, body.cache_salt, max_len, files)
        if not isinstance(body, QueuedBody):
            return Prepared(None, reply(model, body, max_len, attachments))
        ready = replace(submission(model, body, max_len, attachments), decoding=None)
        return Prepared(ready, json.dumps(body.for_reply(), ensure_ascii=False).encode())


def fork_server(model: InputProcessor) -> ForkServer[ParserWorker]:
    digest = _prompt_files_digest(model.config, model.settings)
    settings = replace(model.settings, api_key=None, admin_key=None)
    return ForkServer(ParserWorker, model.root, model.config, settings, digest)


def name_of(kind: type[Body]) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def submission(
    model: InputProcessor, body: QueuedBody, max_len: int, attachments: Sequence[ResolvedMedia] = ()
) -> PreparedRequest:
    if isinstance(body, ChatBody):
        return model.chat(body, max_len, attachments)
    if isinstance(body, CompletionBody):
        return model.completion(body, max_len)
    assert isinstance(body, EmbeddingBody)
    return model.embedding(body, max_len)


def reply(
    model: InputProcessor, body: Body, max_len: int, attachments: Sequence[ResolvedMedia] = ()
) -> bytes:
    model.check_name(body.model)
    if isinstance(body, TokenizeBody):
        return _tokenize(model, body, max_len, attachments)
    assert isinstance(body, DetokenizeBody)
    return _detokenize(model, body, max_len)


def _tokenize(
    model: InputProcessor, body: TokenizeBody, max_len: int, attachments: Sequence[ResolvedMedia]
) -> bytes:
    if (body.prompt is None) != bool(body.messages):
        raise RequestError("give one of prompt and messages", param="prompt")
    text = model.render(body) if body.prompt is None else body.prompt
    add = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    set_current_field(field := "messages" if body.messages else "prompt")
    tokens, _ = model.attacher.place(model.prompter.encode(text, field, add), attachments)
    spell = model.tokenizer.backend.id_to_token
    names = [spell(token_id) for token_id in tokens] if body.return_token_strs else None
    return encode(
        {"count": len(tokens), "max_model_len": max_len, "tokens": tokens, "token_strs": names}
    )


def _detokenize(model: InputProcessor, body: DetokenizeBody, max_len: int) -> bytes:
    if len(body.tokens) > max_len:
        raise RequestError(
            f"tokens has {len(body.tokens):,} ids; --max-model-len is {max_len:,}", param="tokens"
        )
    model.prompter.check_ids(body.tokens, "tokens")
    text = model.tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)
    return encode({"prompt": text})


def _prompt_files_digest(config: ModelConfig, settings: RouterSettings) -> str:
    """A fork server may start long after the router, and must make the same prompts."""
    named = (path for word in _PROMPT_FILES for path in sorted(config.folder.glob(f"*{word}*")))
    digest = sha256()
    for path in (*named, Path(settings.chat_template or "").expanduser()):
        try:
            digest.update(path.read_bytes())
        except OSError:  # a folder, or a template that was given as text
            continue
    return digest.hexdigest()
