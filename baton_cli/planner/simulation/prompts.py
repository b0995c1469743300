"""Generates token ids for a trace's requests."""

from collections import defaultdict
from itertools import count

from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID


class PromptGenerator:
    """Builds prompts that share tokens exactly where the trace's prefix ids are equal."""

    def __init__(self) -> None:
        self._unused_token_ids = count(1)  # answers are made of token 0
        self._token_ids_by_prefix: defaultdict[int, int] = defaultdict(
            self._unused_token_ids.__next__
        )

    def request(self, traced: TracedRequest) -> Request:
        length, tokens = traced.prompt_tokens, pack(())
        for prefix_id in traced.prefix_ids:
            size = min(TOKENS_PER_PREFIX_ID, length - len(tokens))
            tokens += pack([self._token_ids_by_prefix[prefix_id]]) * size
        tokens += pack([next(self._unused_token_ids)]) * (length - len(tokens))
        return Request(tokens, length, SamplingParams(traced.output_tokens))
