"""Checks a body against the model, and makes of it a submission. In a worker, or the router."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from json.encoder import encode_basestring_ascii

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.packed import PackedIds, pack
from baton.core.request import Request, SamplingParams, Thinking
from baton.core.settings import RouterSettings
from baton.media.tiling import Tiling
from baton.sandbox.child import blame
from router.answer import Submission
from router.api import answer_size, structure
from router.api.bodies.base import QueuedBody
from router.api.bodies.conversation import Conversation
from router.api.bodies.generating import ChatBody, CompletionBody, GeneratingBody
from router.api.bodies.reading import EmbeddingBody
from router.api.prompts import Prompter
from router.api.sampling import Sampling
from router.choice import Decoding, TextRules
from router.grammars import Grammars
from router.media.attachments import Attacher, Attachment
from router.parsers.formats import PLAIN_CALLS, REASONING_FORMATS, TOOL_FORMATS
from router.parsers.thinking import Opening

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
MAX_BATCH_TOKENS = 1 << 21  # in all the prompts of a request that has several
_OPENING_TOKENS = 32  # at a prompt's end: enough to hold a tag, however it is spelled


class ServedModel:
    def __init__(self, root: str, config: ModelConfig, settings: RouterSettings) -> None:
        self.name = settings.served_model_name or root
        self.root, self.config, self.settings = root, config, settings
        tokenizer = self.tokenizer = Tokenizer(config.folder, settings.chat_template)
        reasoning, calls = settings.reasoning_parser, settings.tool_call_parser
        self._reasoning = REASONING_FORMATS[reasoning] if reasoning else None
        self._calls = TOOL_FORMATS[calls] if calls else None
        tiling, trusts_templates = Tiling.of(config), settings.trust_request_chat_template
        self.prompter = Prompter(
            tokenizer, config.vocab_size, trusts_templates, bool(tiling), self._calls
        )
        self.attacher = Attacher(tiling, tokenizer, settings)
        end_ids = tokenizer.end_ids(config)
        self._sampling = Sampling(config, end_ids, self.prompter, settings.logprobs_mode)
        self.grammars = Grammars(tokenizer)
        self.special_tokens = tokenizer.special_tokens()
        self._pooling = settings.pooling
        self.decoding = Decoding(tokenizer, self._reasoning, self._calls or PLAIN_CALLS)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; {self.name!r} is",
                param="model",
                status=HTTPStatus.NOT_FOUND,
            )

    def render(self, chat: Conversation) -> str:
        blame(chat.own_template[0] if chat.own_template else "messages")
        return self.prompter.render(chat)

    def chat(
        self, body: ChatBody, max_model_len: int, attachments: Sequence[Attachment] = ()
    ) -> Submission:
        self.check_name(body.model)
        field = "prompt_token_ids" if body.prompt_token_ids else "messages"
        source = body.prompt_token_ids or self.render(body)
        if body.own_template or body.prompt_token_ids:
            blame(field)
        prompt = self.prompter.prompt(source, field, body.add_special_tokens, max_model_len)
        if attachments:
            token_ids, media = self.attacher.place(prompt, attachments)
            prompt = self.prompter.prompt(token_ids, field, False, max_model_len)
        grammar, grammar_field, calls = structure.of_chat(body, self.grammars, self._calls)
        opening = self._opening(body, prompt)
        thinking = self._thinking(body, opening)
        if body.bad_words:
            blame("bad_words")
        requests = self._sampling.requests(
            body, [prompt], max_model_len, max_model_len, grammar, thinking
        )
        if attachments:
            requests = [replace(request, media=media) for request in requests]
        text = self._text_rules(body, body.continue_final_message, opening, bool(calls))
        allowance = answer_size.allowance(body, requests, _json_bytes(body.echoed))
        files = {attachment.digest: attachment.data for attachment in attachments}
        suspect = grammar_field or (field if files else None)
        return Submission(
            _id("chatcmpl", body),
            requests,
            text,
            self.decoding,
            body.n,
            body.priority,
            suspect,
            files,
            allowance,
        )

    def completion(self, body: CompletionBody, max_model_len: int) -> Submission:
        self.check_name(body.model)
        field = "prompt_token_ids" if body.prompt_token_ids else "prompt"
        if not (sources := body.prompt_token_ids or body.prompt):
            raise RequestError("prompt is required", param="prompt")
        prompts = self._prompts(sources, field, body.add_special_tokens, max_model_len)
        grammar, grammar_field, _ = structure.of_text(body, self.grammars)
        if body.bad_words:
            blame("bad_words")
        requests = self._sampling.requests(
            body, prompts, max_model_len, COMPLETION_MAX_TOKENS, grammar
        )
        echoed = map(self._text, sources if body.echo else ())
        return Submission(
            _id("cmpl", body),
            requests,
            self._text_rules(body, continues=True),
            self.decoding,
            body.n,
            body.priority,
            grammar_field,
            allowance=answer_size.allowance(body, requests, sum(map(_json_bytes, echoed))),
        )

    def embedding(self, body: EmbeddingBody, max_model_len: int) -> Submission:
        self.check_name(body.model)
        prompts = self._prompts(body.input, "input", body.add_special_tokens, max_model_len)
        params = SamplingParams(max_tokens=1, pooling=self._pooling)
        requests = [
            Request(prompt, len(prompt), params, cache_salt=body.cache_salt) for prompt in prompts
        ]
        return Submission(_id("embd", body), requests, None, self.decoding, priority=body.priority)

    def probe(self) -> Submission:
        """The least that takes a prompt, a hand-off and a step of decoding. It passes the queue."""
        request = Request(pack([0]), 1, SamplingParams(max_tokens=2))
        name = f"health-{uuid.uuid4()}"
        return Submission(name, [request], TextRules(), self.decoding, priority=-(1 << 63))

    def _prompts(
        self, sources: Sequence[str | list[int]], field: str, add_special_tokens: bool, max_len: int
    ) -> list[PackedIds]:
        blame(field)
        prompts, tokens, most = [], 0, max(MAX_BATCH_TOKENS, max_len)
        for source in sources:
            prompts.append(self.prompter.prompt(source, field, add_special_tokens, max_len))
            if (tokens := tokens + len(prompts[-1])) > most:
                raise RequestError(
                    f"the first {len(prompts):,} prompts have {tokens:,} tokens; "
                    f"the limit for one request is {most:,}",
                    param=field,
                )
        return prompts

    def _text(self, source: str | list[int]) -> str:
        if isinstance(source, str):
            return source
        return self.tokenizer.decode(source, skip_special_tokens=False)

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
        opening: Opening | None = None,
        reads_calls: bool = False,
    ) -> TextRules | None:
        if body.length == 0:
            return None
        stops, keeps_stop = (
            tuple(self._sampling.stop_strings(body)),
            body.include_stop_str_in_output,
        )
        return TextRules(
            continues, body.skip_special_tokens, stops, keeps_stop, opening, reads_calls
        )


def _json_bytes(text: str) -> int:
    return len(encode_basestring_ascii(text)) if text else 0


def _id(kind: str, body: QueuedBody) -> str:
    if body.request_id:
        return f"{kind}-{body.request_id.removeprefix(f'{kind}-')}"
    user = f"{body.user}-" if body.user else ""
    return f"{kind}-{user}{uuid.uuid4()}"
