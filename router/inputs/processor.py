"""Checks a body against the model, and makes of it a submission. In a worker, or the router."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from json.encoder import encode_basestring_ascii

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.packed_ids import PackedIds, pack
from baton.core.request import ReasoningConfig, Request, SamplingParams
from baton.core.settings import RouterSettings
from baton.multimodal.idefics3 import Idefics3Processor
from baton.sandbox.fork_server import set_current_field
from router.api.body import QueuedBody
from router.api.openai.schemas.conversation import Conversation
from router.api.openai.schemas.generation import ChatBody, CompletionBody, GenerationBody
from router.api.openai.schemas.reading import EmbeddingBody
from router.inputs import output_limit, structured_output
from router.inputs.grammars import GrammarBuilder
from router.inputs.media.resolver import MediaResolver, ResolvedMedia
from router.inputs.prompts import PromptRenderer
from router.inputs.sampling import SamplingParamsBuilder
from router.outputs.choice import DecoderFactory, TextOptions
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT, REASONING_FORMATS, TOOL_FORMATS
from router.outputs.parsers.reasoning import ReasoningState
from router.requests.stream import PreparedRequest

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
MAX_BATCH_TOKENS = 1 << 21  # in all the prompts of a request that has several
_OPENING_TOKENS = 32  # at a prompt's end: enough to hold a tag, however it is spelled


class InputProcessor:
    def __init__(self, root: str, config: ModelConfig, settings: RouterSettings) -> None:
        self.name = settings.served_model_name or root
        self.root, self.config, self.settings = root, config, settings
        tokenizer = self.tokenizer = Tokenizer(config.folder, settings.chat_template)
        reasoning, calls = settings.reasoning_parser, settings.tool_call_parser
        self._reasoning = REASONING_FORMATS[reasoning] if reasoning else None
        self._calls = TOOL_FORMATS[calls] if calls else None
        processor, trusts_templates = (
            Idefics3Processor.for_model(config),
            settings.trust_request_chat_template,
        )
        self.prompter = PromptRenderer(
            tokenizer, config.vocab_size, trusts_templates, bool(processor), self._calls
        )
        self.attacher = MediaResolver(processor, tokenizer, settings)
        end_ids = tokenizer.all_eos_token_ids(config)
        self._sampling = SamplingParamsBuilder(
            config, end_ids, self.prompter, settings.logprobs_mode
        )
        self.grammars = GrammarBuilder(tokenizer)
        self.special_tokens = tokenizer.special_tokens()
        self._pooling = settings.pooling
        self.decoding = DecoderFactory(
            tokenizer, self._reasoning, self._calls or DEFAULT_TOOL_FORMAT
        )

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; {self.name!r} is",
                param="model",
                status=HTTPStatus.NOT_FOUND,
            )

    def render(self, chat: Conversation) -> str:
        set_current_field(chat.own_template[0] if chat.own_template else "messages")
        return self.prompter.render(chat)

    def chat(
        self, body: ChatBody, max_model_len: int, attachments: Sequence[ResolvedMedia] = ()
    ) -> PreparedRequest:
        self.check_name(body.model)
        field = "prompt_token_ids" if body.prompt_token_ids else "messages"
        source = body.prompt_token_ids or self.render(body)
        if body.own_template or body.prompt_token_ids:
            set_current_field(field)
        prompt = self.prompter.prompt(source, field, body.add_special_tokens, max_model_len)
        if attachments:
            token_ids, media = self.attacher.place(prompt, attachments)
            prompt = self.prompter.prompt(token_ids, field, False, max_model_len)
        grammar, grammar_field, calls = structured_output.of_chat(body, self.grammars, self._calls)
        opening = self._opening(body, prompt)
        thinking = self._thinking(body, opening)
        if body.bad_words:
            set_current_field("bad_words")
        requests = self._sampling.requests(
            body, [prompt], max_model_len, max_model_len, grammar, thinking
        )
        if attachments:
            requests = [replace(request, media=media) for request in requests]
        text = self._text_rules(body, body.continue_final_message, opening, bool(calls))
        allowance = output_limit.allowance(body, requests, _json_bytes(body.echoed))
        files = {attachment.digest: attachment.data for attachment in attachments}
        suspect = grammar_field or (field if files else None)
        return PreparedRequest(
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

    def completion(self, body: CompletionBody, max_model_len: int) -> PreparedRequest:
        self.check_name(body.model)
        field = "prompt_token_ids" if body.prompt_token_ids else "prompt"
        if not (sources := body.prompt_token_ids or body.prompt):
            raise RequestError("prompt is required", param="prompt")
        prompts = self._prompts(sources, field, body.add_special_tokens, max_model_len)
        grammar, grammar_field, _ = structured_output.of_text(body, self.grammars)
        if body.bad_words:
            set_current_field("bad_words")
        requests = self._sampling.requests(
            body, prompts, max_model_len, COMPLETION_MAX_TOKENS, grammar
        )
        echoed = map(self._text, sources if body.echo else ())
        return PreparedRequest(
            _id("cmpl", body),
            requests,
            self._text_rules(body, continues=True),
            self.decoding,
            body.n,
            body.priority,
            grammar_field,
            allowance=output_limit.allowance(body, requests, sum(map(_json_bytes, echoed))),
        )

    def embedding(self, body: EmbeddingBody, max_model_len: int) -> PreparedRequest:
        self.check_name(body.model)
        prompts = self._prompts(body.input, "input", body.add_special_tokens, max_model_len)
        params = SamplingParams(max_tokens=1, pooling=self._pooling)
        requests = [
            Request(prompt, len(prompt), params, cache_salt=body.cache_salt) for prompt in prompts
        ]
        return PreparedRequest(
            _id("embd", body), requests, None, self.decoding, priority=body.priority
        )

    def probe(self) -> PreparedRequest:
        """The least that takes a prompt, a hand-off and a step of decoding. It passes the queue."""
        request = Request(pack([0]), 1, SamplingParams(max_tokens=2))
        name = f"health-{uuid.uuid4()}"
        return PreparedRequest(name, [request], TextOptions(), self.decoding, priority=-(1 << 63))

    def _prompts(
        self, sources: Sequence[str | list[int]], field: str, add_special_tokens: bool, max_len: int
    ) -> list[PackedIds]:
        set_current_field(field)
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

    def _opening(self, body: ChatBody, prompt: PackedIds) -> ReasoningState:
        if not self._reasoning:
            return ReasoningState.OFF
        end = self.tokenizer.decode(prompt[-_OPENING_TOKENS:], skip_special_tokens=False)
        continued = body.messages[-1].text if body.continue_final_message and body.messages else ""
        return self._reasoning.opening_after(end, continued)

    def _thinking(self, body: ChatBody, opening: ReasoningState) -> ReasoningConfig | None:
        form, budget = self._reasoning, body.reasoning_max_tokens
        if not form and budget is not None:
            raise RequestError(
                "reasoning_max_tokens needs --reasoning-parser", param="reasoning_max_tokens"
            )
        if not form or opening is ReasoningState.OFF:
            return None
        return ReasoningConfig(form.start, form.end, opening is ReasoningState.OPEN, budget)

    def _text_rules(
        self,
        body: GenerationBody,
        continues: bool,
        opening: ReasoningState | None = None,
        reads_calls: bool = False,
    ) -> TextOptions | None:
        if body.length == 0:
            return None
        stops, keeps_stop = (
            tuple(self._sampling.stop_strings(body)),
            body.include_stop_str_in_output,
        )
        return TextOptions(
            continues, body.skip_special_tokens, stops, keeps_stop, opening, reads_calls
        )


def _json_bytes(text: str) -> int:
    return len(encode_basestring_ascii(text)) if text else 0


def _id(kind: str, body: QueuedBody) -> str:
    if body.request_id:
        return f"{kind}-{body.request_id.removeprefix(f'{kind}-')}"
    user = f"{body.user}-" if body.user else ""
    return f"{kind}-{user}{uuid.uuid4()}"
