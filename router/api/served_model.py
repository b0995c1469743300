"""Checks a body against the model, and makes of it a submission. It may run in any thread."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.packed import PackedIds, pack
from baton.core.request import Request, SamplingParams, Thinking
from baton.core.settings import RouterSettings
from baton.media.tiling import Tiling
from router.answer import Submission
from router.api import structure
from router.api.bodies.base import QueuedBody
from router.api.bodies.generating import ChatBody, CompletionBody, GeneratingBody
from router.api.bodies.reading import EmbeddingBody
from router.api.prompts import Prompter
from router.api.sampling import Sampling
from router.choice import TextRules
from router.grammars import Grammars
from router.media.attachments import Attacher, Attachment
from router.parsers.choice import ChoiceParser
from router.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from router.parsers.thinking import Opening
from router.text import Detokenizer, spell_out

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_OPENING_TOKENS = 32  # at a prompt's end: enough to hold a tag, however it is spelled


class ServedModel:
    def __init__(self, root: str, config: ModelConfig, settings: RouterSettings) -> None:
        self.name = settings.served_model_name or root
        self.root = root
        tokenizer = self.tokenizer = Tokenizer(config.folder, settings.chat_template)
        tiling, trusts_templates = Tiling.of(config), settings.trust_request_chat_template
        self.prompter = Prompter(tokenizer, config.vocab_size, trusts_templates, bool(tiling))
        self.attacher = Attacher(tiling, tokenizer, settings)
        end_ids = tokenizer.end_ids(config)
        self._sampling = Sampling(config, end_ids, self.prompter, settings.logprobs_mode)
        self._grammars = Grammars(tokenizer)
        self._spellings = spell_out(tokenizer)
        self.special_tokens = tokenizer.special_tokens()
        self._special_ids = {text: token_id for token_id, text in self.special_tokens.items()}
        self._pooling = settings.pooling
        reasoning, calls = settings.reasoning_parser, settings.tool_call_parser
        self._reasoning = REASONING_FORMATS[reasoning] if reasoning else None
        self._calls = TOOL_FORMATS[calls] if calls else None

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; {self.name!r} is",
                param="model",
                status=HTTPStatus.NOT_FOUND,
            )

    def chat(
        self, body: ChatBody, max_model_len: int, attachments: Sequence[Attachment] = ()
    ) -> Submission:
        self.check_name(body.model)
        field = "prompt_token_ids" if body.prompt_token_ids else "messages"
        source = body.prompt_token_ids or self.prompter.render(body)
        prompt = self.prompter.prompt(source, field, body.add_special_tokens, max_model_len)
        if attachments:
            token_ids, media = self.attacher.place(prompt, attachments)
            prompt = self.prompter.prompt(token_ids, field, False, max_model_len)
        grammar, grammar_field, calls = structure.of_chat(body, self._grammars, self._calls)
        opening = self._opening(body, prompt)
        thinking = self._thinking(body, opening)
        requests = self._sampling.requests(
            body, [prompt], max_model_len, max_model_len, grammar, thinking
        )
        if attachments:
            requests = [replace(request, media=media) for request in requests]
        forms = [form for form in (self._reasoning, calls) if form]
        parser = partial(ChoiceParser, self._reasoning, opening, calls) if forms else None
        tags = [tag for form in forms for tag in form.tags]
        text = self._text_rules(body, body.continue_final_message, tags, parser)
        files = {attachment.digest: attachment.data for attachment in attachments}
        suspect = grammar_field or (field if files else None)
        return Submission(
            _id("chatcmpl", body), requests, text, body.n, body.priority, suspect, files
        )

    def completion(self, body: CompletionBody, max_model_len: int) -> Submission:
        self.check_name(body.model)
        field = "prompt_token_ids" if body.prompt_token_ids else "prompt"
        if not (sources := body.prompt_token_ids or body.prompt):
            raise RequestError("prompt is required", param="prompt")
        prompts = [
            self.prompter.prompt(source, field, body.add_special_tokens, max_model_len)
            for source in sources
        ]
        grammar, grammar_field, _ = structure.of_text(body, self._grammars)
        requests = self._sampling.requests(
            body, prompts, max_model_len, COMPLETION_MAX_TOKENS, grammar
        )
        text = self._text_rules(body, continues=True)
        return Submission(_id("cmpl", body), requests, text, body.n, body.priority, grammar_field)

    def embedding(self, body: EmbeddingBody, max_model_len: int) -> Submission:
        self.check_name(body.model)
        prompts = [
            self.prompter.prompt(source, "input", body.add_special_tokens, max_model_len)
            for source in body.input
        ]
        params = SamplingParams(max_tokens=1, pooling=self._pooling)
        requests = [
            Request(prompt, len(prompt), params, cache_salt=body.cache_salt) for prompt in prompts
        ]
        return Submission(_id("embd", body), requests, None, priority=body.priority)

    def probe(self) -> Submission:
        """The least that takes a prompt, a hand-off and a step of decoding. It passes the queue."""
        request = Request(pack([0]), 1, SamplingParams(max_tokens=2))
        text = TextRules(partial(self._detokenizer, {}, False))
        return Submission(f"health-{uuid.uuid4()}", [request], text, priority=-(1 << 63))

    def _opening(self, body: ChatBody, prompt: PackedIds) -> Opening:
        if not self._reasoning:
            return Opening.OFF
        end = self.tokenizer.decode(prompt[-_OPENING_TOKENS:], skip_special_tokens=False)
        continued = body.messages[-1].text if body.continue_final_message and body.messages else ""
        return self._reasoning.opening_after(end, continued)

    def _thinking(self, body: ChatBody, opening: Opening) -> Thinking | None:
        form, budget = self._reasoning, body.reasoning_max_tokens
        if not form and budget is not None:
            raise RequestError(
                "reasoning_max_tokens needs --reasoning-parser", param="reasoning_max_tokens"
            )
        if not form or opening is Opening.OFF:
            return None
        return Thinking(form.start, form.end, opening is Opening.OPEN, budget)

    def _text_rules(
        self,
        body: GeneratingBody,
        continues: bool,
        tags: Iterable[str] = (),
        parser: Callable[[], ChoiceParser] | None = None,
    ) -> TextRules | None:
        if body.length == 0:
            return None
        kept = self.special_tokens
        if body.skip_special_tokens:
            kept = {self._special_ids[tag]: tag for tag in tags if tag in self._special_ids}
        detokenizer = partial(self._detokenizer, kept, continues)
        return TextRules(detokenizer, body.stop, body.include_stop_str_in_output, parser)

    def _detokenizer(
        self, kept: Mapping[int, str], continues: bool, request: Request
    ) -> Detokenizer:
        prompt = request.token_ids if continues else ()
        return Detokenizer(self.tokenizer, self._spellings, kept, prompt)


def _id(kind: str, body: QueuedBody) -> str:
    if body.request_id:
        return f"{kind}-{body.request_id.removeprefix(f'{kind}-')}"
    user = f"{body.user}-" if body.user else ""
    return f"{kind}-{user}{uuid.uuid4()}"
