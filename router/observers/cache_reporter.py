"""Gives each request its `cache`: its tokens by source, and the reason for its miss."""

import secrets
from collections.abc import Iterable

from baton.core.cache_report import CacheMiss, CacheReport, MissReason
from baton.core.cache_sources import CacheSource
from baton.core.kv import KVLayout
from baton.telemetry.request_metrics import CacheTotals
from router.dispatch.records import RequestState
from router.dispatch.sequence import RouterSequence
from router.observers.prompt_hashes import SEGMENT_TOKENS, PromptHashes
from router.observers.prompt_history import Match, PastRequest, PromptHistory
from router.requests.observer import HttpCall, RequestObserver
from router.requests.stream import RequestStream


class PromptExplainer:
    """Follows one prompt from its arrival to its end, and compares it with the history."""

    def __init__(self, leader: RouterSequence, history: PromptHistory, secret: bytes) -> None:
        """Call it on arrival: only KV that was there by then can have been lost to the prompt."""
        self.report: CacheReport | None = None
        self._leader = leader
        self._choices = [leader, *leader.siblings]
        self._history = history
        is_hashed = leader.request.prompt_len >= SEGMENT_TOKENS
        self._hashes = PromptHashes(secret, leader.request) if is_hashed else None
        self._on_arrival = history.matches(self._hashes) if self._hashes else ()
        self._past: PastRequest | None = None

    def explain(self) -> CacheReport | None:
        """Reports on the prompt and remembers it, if it was computed since the last call."""
        leader, node = self._leader, self._leader.prompt_node
        if self.report or not (node and leader.tokens):
            return None
        request, layout = leader.request, node.fingerprint.layout
        weights = f"{node.fingerprint.checkpoint} {node.fingerprint.weights}"
        limit, miss = layout.reusable_blocks(request.prompt_len) * layout.block_size, None
        if node.caches_prefixes:
            if leader.cached_tokens < limit and not request.params.reads_every_position:
                miss = self._miss(layout, limit, weights)
            if self._hashes:
                state_tokens = leader.cached_tokens, limit
                self._past = self._history.add_prompt(self._hashes, weights, state_tokens)
        self.report = CacheReport(leader.hits.by_source(request.prompt_len), miss)
        return self.report

    def remember_answers(self) -> None:
        """Adds each answer to the history, but for its last token, which has no KV."""
        if not (self._past and self._hashes):
            return
        for choice in self._choices:
            key = self._hashes.key_with([token.id for token in choice.tokens[:-1]])
            self._history.add_answer(self._past, key)

    def _miss(self, layout: KVLayout, limit: int, weights: str) -> CacheMiss:
        """Says why the first block that was computed, of those before `limit`, was not reused."""
        hit_tokens, hashes = self._leader.cached_tokens, self._hashes
        if self._leader.elsewhere_tokens > hit_tokens:
            return CacheMiss(MissReason.PLACED_ELSEWHERE, hit_tokens)
        lost_weights = {
            past.weights
            for match in self._on_arrival
            for past in match.requests
            if _could_supply(past, match, layout, limit) > hit_tokens
        }
        if lost_weights:
            reason = MissReason.EVICTED if weights in lost_weights else MissReason.WEIGHTS_CHANGED
            return CacheMiss(reason, hit_tokens)
        start = self._history.divergence(hashes) if hashes else None
        # A hit past that segment is on a prompt that this router has not seen, or has forgotten.
        if hashes and start is not None and hit_tokens < start + SEGMENT_TOKENS:
            at_token = max(self._history.locate(hashes, start), hit_tokens)
            return CacheMiss(MissReason.DIVERGED, at_token)
        return CacheMiss(MissReason.NEW, hit_tokens)


class CacheReporter(RequestObserver):
    """Sets `RequestRecord.cache` and counts it. It must come before the observers that read it."""

    def __init__(self, totals: CacheTotals) -> None:
        self._totals = totals
        self._history = PromptHistory()
        self._secret = secrets.token_bytes(32)
        self._prompts: dict[RequestStream, list[PromptExplainer]] = {}

    def on_queued(self, stream: RequestStream, call: HttpCall) -> None:
        self._prompts[stream] = [
            PromptExplainer(leader, self._history, self._secret) for leader in stream.leaders
        ]

    def on_first_token(self, stream: RequestStream) -> None:
        self._report(stream, self._prompts[stream])

    def on_ended(self, stream: RequestStream) -> None:
        self._report(stream, prompts := self._prompts.pop(stream))
        if stream.record.state is not RequestState.FAILED:
            for prompt in prompts:
                prompt.remember_answers()

    def _report(self, stream: RequestStream, prompts: list[PromptExplainer]) -> None:
        if stream.record.cache:
            return
        for prompt in prompts:
            if report := prompt.explain():
                self._totals.add(report)
        if len(reports := [each.report for each in prompts if each.report]) == len(prompts):
            stream.record.cache = _joined(reports)


def _could_supply(past: PastRequest, match: Match, layout: KVLayout, limit: int) -> int:
    """Returns the hit that a past request would have given, if its KV had been kept."""
    shared = min(match.num_tokens // layout.block_size * layout.block_size, limit)
    if layout.state_groups:
        return max((at for at in past.state_tokens if at <= shared), default=0)
    return shared


def _joined(reports: Iterable[CacheReport]) -> CacheReport:
    """Reports on a batch of prompts as if they followed each other. Its miss is their first."""
    tokens, miss = dict.fromkeys(CacheSource, 0), None
    for report in reports:
        if report.miss and not miss:
            miss = CacheMiss(report.miss.reason, sum(tokens.values()) + report.miss.at_token)
        for source, count in report.tokens.items():
            tokens[source] += count
    return CacheReport(tokens, miss)
