"""Follows sequences through their grammars, each of which has a sandbox process of its own.

So a grammar that crashes, or exceeds its budget, ends only the sequences that use it. A step waits
a short time for its masks, and goes on without the sequences whose masks take longer.
"""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from threading import Lock

from baton.core.errors import RequestError
from baton.sandbox.process import ExitCause, ForkServer, SandboxError, SandboxProcess
from baton.sandbox.protocol import CallBudget
from baton.worker.grammar.masks import Mask, MaskHandler, MaskRequest

# More than a router allows, since the router's processor may be faster.
COMPILE_BUDGET = CallBudget(10.0, 384 << 20)
# The budget of one grammar in one step: its first mask, each further mask, and each token.
FIRST_MASK_CPU_S, MASK_CPU_S, TOKEN_CPU_S = 1.0, 0.02, 0.0002
_MATCHER_BYTES = 1 << 20  # for each matcher, besides the memory for compiling
STEP_WAIT_S = 0.1  # how long a step waits for the masks that it has asked for
_LATE_WAIT_S = 0.002  # and for those that an earlier step gave up on, so an idle node does not spin
# Compiled grammars that no sequence uses are kept up to these limits.
_MAX_IDLE_GRAMMARS, _MAX_IDLE_BYTES = 32, 256 << 20
_KEEP_PREPARED_S = 60.0  # time for a prepared sequence to get through its prompt


class MaskPendingError(Exception):
    """The grammar's process is still computing this mask."""


class CompiledGrammar:
    """One grammar and its sandbox process.

    Any thread may compile it. After that, only the thread that computes masks uses the process.
    """

    def __init__(self, text: str, server: ForkServer[MaskHandler]) -> None:
        self.matchers = weakref.WeakSet["GrammarMatcher"]()
        self.dropped_ids: list[int] = []  # of the matchers that the process can free
        self.keep_until_s = 0.0
        self.process: SandboxProcess[MaskHandler] | None = None
        self.error: str | None = None
        self.first_mask: Mask | None = None
        self._text = text
        self._server = server
        self._lock = Lock()

    def compile(self) -> None:
        """Starts a process and compiles, unless one is alive or the grammar has failed."""
        with self._lock:
            if self.error or (self.process and self.process.is_alive):
                return
            try:
                process = self._server.fork()
                self.first_mask = process.begin(COMPILE_BUDGET, MaskHandler.compile, self._text)()
                self.process = process
            except (RequestError, RuntimeError) as error:
                self.error = _describe("compiling it", error)

    def request_masks(
        self, matchers: list["GrammarMatcher"], may_retry: bool = True
    ) -> Callable[[], None]:
        """Sends one request for all these masks. Returns a function that waits and stores them."""
        self.compile()
        if self.error or not (process := self.process):
            return lambda: self._fail(matchers)
        requests = [matcher.request_for(process) for matcher in matchers]
        # One at a time, since a finalizer on another thread may append meanwhile.
        dropped_ids = [self.dropped_ids.pop() for _ in range(len(self.dropped_ids))]
        tokens = sum(len(request.token_ids) for request in requests)
        num_masks = sum(1 + len(request.drafts) for request in requests)
        budget = CallBudget(
            round(FIRST_MASK_CPU_S + MASK_CPU_S * (num_masks - 1) + TOKEN_CPU_S * tokens, 2),
            COMPILE_BUDGET.memory_bytes + _MATCHER_BYTES * len(self.matchers),
        )
        wait = process.begin(budget, MaskHandler.compute_masks, dropped_ids, requests)

        def store_masks() -> None:
            try:
                for matcher, masks in zip(matchers, wait(), strict=True):
                    matcher.masks = masks
            except (SandboxError, RuntimeError) as error:
                if may_retry and isinstance(error, SandboxError) and error.cause is ExitCause.LOST:
                    self.request_masks(matchers, may_retry=False)()
                else:
                    self.error = _describe("finding the next tokens", error)
                    self._fail(matchers)

        return store_masks

    def has_answered(self, timeout_s: float) -> bool:
        """Waits up to `timeout_s` for the last `request_masks` to succeed or fail."""
        return bool(self.error) or not self.process or self.process.has_answered(timeout_s)

    def _fail(self, matchers: list["GrammarMatcher"]) -> None:
        for matcher in matchers:
            matcher.masks = [Mask(b"", error=self.error)]


class GrammarMatcher:
    """One sequence's place in a grammar. It keeps its tokens, so a new process can take over."""

    def __init__(self, grammar: CompiledGrammar, matcher_id: int, pool: "MatcherPool") -> None:
        self.grammar = grammar
        self.drafts: list[int] = []  # that may follow its tokens
        self.masks: list[Mask] = []  # after its tokens, and then after each of `_sent_drafts`
        self._sent_drafts: list[int] = []
        self._id = matcher_id
        self._pool = pool
        self._token_ids: list[int] = []
        self._process: SandboxProcess[MaskHandler] | None = None
        self._num_sent_tokens = 0  # to that process
        weakref.finalize(self, grammar.dropped_ids.append, matcher_id)

    def accept_token(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        self.masks = []
        self._pool.needing_masks.add(self)

    def next_mask(self) -> Mask:
        """Raises `MaskPendingError` until `MatcherPool.compute_masks` has brought the mask."""
        if not self._token_ids:
            if not self.grammar.first_mask:
                self.grammar.compile()
            return self.grammar.first_mask or Mask(b"", error=self.grammar.error)
        if not self.masks:
            raise MaskPendingError
        return self.masks[0]

    def draft_masks(self) -> list[Mask]:
        """Returns the masks after the first of `drafts`, as far as they came with the next mask."""
        return self.masks[1:] if self.drafts == self._sent_drafts else []

    def request_for(self, process: SandboxProcess[MaskHandler]) -> MaskRequest:
        """Returns a request with the tokens that this process has not been sent."""
        start = self._num_sent_tokens if process is self._process else 0
        self._process, self._num_sent_tokens = process, len(self._token_ids)
        self._sent_drafts = self.drafts
        return MaskRequest(self._id, self._token_ids[start:], self.drafts)


class MatcherPool:
    """Caches compiled grammars, creates matchers, and computes all their masks once per step."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self.needing_masks = weakref.WeakSet[GrammarMatcher]()
        self._server = ForkServer(MaskHandler, tokenizer_json, vocab_size, eos_token_ids)
        self._grammars: dict[str, CompiledGrammar] = {}  # the least recently used first
        # Grammars with a request in flight, each with the function that stores its masks.
        self._in_flight: dict[CompiledGrammar, Callable[[], None]] = {}
        self._matcher_ids = count()
        self._lock = Lock()

    def prepare(self, text: str) -> None:
        """Compiles a grammar ahead of its first use. One that has failed gets another try."""
        with self._lock:
            if text in self._grammars and self._grammars[text].error:
                del self._grammars[text]
            grammar = self._get(text)
            grammar.keep_until_s = time.monotonic() + _KEEP_PREPARED_S
            evicted = self._evict_idle()
        for process in evicted:
            process.kill()
        grammar.compile()

    def new_matcher(self, text: str) -> GrammarMatcher:
        with self._lock:
            grammar = self._get(text)
            matcher = GrammarMatcher(grammar, next(self._matcher_ids), self)
            grammar.matchers.add(matcher)
            grammar.keep_until_s = 0.0
        return matcher

    def compute_masks(self) -> None:
        """Asks all processes for the missing masks at once, and waits `STEP_WAIT_S` at most."""
        if not (self._in_flight or self.needing_masks):
            return
        start_s = time.monotonic()
        self._collect(list(self._in_flight), start_s + min(_LATE_WAIT_S, STEP_WAIT_S))
        by_grammar: defaultdict[CompiledGrammar, list[GrammarMatcher]] = defaultdict(list)
        for matcher in [each for each in self.needing_masks if each.grammar not in self._in_flight]:
            by_grammar[matcher.grammar].append(matcher)
            self.needing_masks.remove(matcher)
        for grammar, matchers in by_grammar.items():
            self._in_flight[grammar] = grammar.request_masks(matchers)
        self._collect(list(by_grammar), start_s + STEP_WAIT_S)

    def _collect(self, grammars: list[CompiledGrammar], deadline_s: float) -> None:
        for grammar in grammars:
            if grammar.has_answered(deadline_s - time.monotonic()):
                self._in_flight.pop(grammar)()

    def _get(self, text: str) -> CompiledGrammar:
        """Finds or creates a grammar, and makes it the most recently used."""
        cached = self._grammars.pop(text, None)
        self._grammars[text] = cached or CompiledGrammar(text, self._server)
        return self._grammars[text]

    def _evict_idle(self) -> list[SandboxProcess[MaskHandler]]:
        """Forgets the oldest of the grammars that no sequence needs. Returns their processes."""
        evicted, num_idle, idle_bytes, now_s = [], 0, 0, time.monotonic()
        for text, grammar in reversed(list(self._grammars.items())):
            if grammar.matchers or grammar.keep_until_s > now_s:
                continue
            num_idle += 1
            idle_bytes += grammar.process.grown_bytes if grammar.process else 0
            if num_idle > _MAX_IDLE_GRAMMARS or idle_bytes > _MAX_IDLE_BYTES:
                del self._grammars[text]
                evicted += [grammar.process] if grammar.process else []
        return evicted


def _describe(work: str, error: Exception) -> str:
    return f"{work} {error.reason}" if isinstance(error, SandboxError) else f"{work} failed"
