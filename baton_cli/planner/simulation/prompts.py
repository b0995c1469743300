"""Makes up tokens for a trace's requests: equal where it says so, and different elsewhere."""

from collections import defaultdict
from itertools import count

from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID


class Prompts:
    def __init__(self) -> None:
        self._unused = count(1)  # answers are made of token 0
        self._by_prefix_id: defaultdict[int, int] = defaultdict(self._unused.__next__)

    def request(self, traced: TracedRequest) -> Request:
        length, tokens = traced.prompt_tokens, pack(())
        for prefix_id in traced.prefix_ids:
            size = min(TOKENS_PER_PREFIX_ID, length - len(tokens))
            tokens += pack([self._by_prefix_id[prefix_id]]) * size
        tokens += pack([next(self._unused)]) * (length - len(tokens))
        return Request(tokens, length, SamplingParams(traced.output_tokens))
