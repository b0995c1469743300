"""Follows sequences through their grammars, each of which has a worker process of its own.

So a grammar that crashes, or passes its budget, ends only the sequences that use it. A step
waits a short time for its masks, and goes on without the sequences whose masks take longer.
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
from baton.worker.grammar.masks import Advance, Mask, MaskWorker

COMPILE = CallBudget(10.0, 384 << 20)  # more than a router allows, whose processor may be quicker
# For the masks of one grammar in one step: the first, each further one, and each token to take in.
STEP_CPU_S, MASK_CPU_S, TOKEN_CPU_S = 1.0, 0.02, 0.0002
WAIT_S = 0.1  # of a step, for all the masks that it has asked for
_LATE_WAIT_S = 0.002  # for those that an earlier step gave up on, or an idle node would spin
MATCHER_BYTES = 1 << 20  # besides the memory for compiling
_IDLE_WORKERS = 32
_IDLE_BYTES = 256 << 20
_AWAITED_S = 60.0  # for a prepared sequence to get through its prompt


class MaskPendingError(Exception):
    """The worker is still computing this mask."""


class _Grammar:
    """Any thread may compile. After that, only the thread that computes masks uses the worker."""

    def __init__(self, text: str, server: ForkServer[MaskWorker]) -> None:
        self.matchers = weakref.WeakSet["Matcher"]()
        self.dropped: list[int] = []
        self.awaited_until_s = 0.0
        self.worker: SandboxProcess[MaskWorker] | None = None
        self.error: str | None = None
        self.first_mask: Mask | None = None
        self._text = text
        self._server = server
        self._lock = Lock()

    def compile(self) -> None:
        with self._lock:
            if self.error or (self.worker and self.worker.is_alive):
                return
            try:
                worker = self._server.fork()
                self.first_mask = worker.begin(COMPILE, MaskWorker.compile, self._text)()
                self.worker = worker
            except (RequestError, RuntimeError) as error:
                self.error = _reason("compiling it", error)

    def begin(self, matchers: list["Matcher"], may_retry: bool = True) -> Callable[[], None]:
        """Asks for their masks. The function that it returns waits for them, and hands them out."""
        self.compile()
        if self.error or not (worker := self.worker):
            return lambda: self._fail(matchers)
        advances = [matcher.advance_on(worker) for matcher in matchers]
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        tokens = sum(len(advance.token_ids) for advance in advances)
        budget = CallBudget(
            round(STEP_CPU_S + MASK_CPU_S * (len(matchers) - 1) + TOKEN_CPU_S * tokens, 2),
            COMPILE.memory_bytes + MATCHER_BYTES * len(self.matchers),
        )
        wait = worker.begin(budget, MaskWorker.masks, dropped, advances)

        def finish() -> None:
            try:
                for matcher, mask in zip(matchers, wait(), strict=True):
                    matcher.mask = mask
            except (SandboxError, RuntimeError) as error:
                if may_retry and isinstance(error, SandboxError) and error.cause is ExitCause.LOST:
                    self.begin(matchers, may_retry=False)()
                else:
                    self.error = _reason("finding the next tokens", error)
                    self._fail(matchers)

        return finish

    def has_answered(self, timeout_s: float) -> bool:
        return bool(self.error) or not self.worker or self.worker.has_answered(timeout_s)

    def _fail(self, matchers: list["Matcher"]) -> None:
        for matcher in matchers:
            matcher.mask = Mask(b"", error=self.error)


class Matcher:
    """One sequence's place in a grammar. It keeps the tokens, so another worker can take over."""

    def __init__(self, grammar: _Grammar, number: int, owner: "Matchers") -> None:
        self.grammar = grammar
        self.mask: Mask | None = None
        self._number = number
        self._owner = owner
        self._token_ids: list[int] = []
        self._worker: SandboxProcess[MaskWorker] | None = None
        self._sent = 0
        weakref.finalize(self, grammar.dropped.append, number)

    def push(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        self.mask = None
        self._owner.behind.add(self)

    def next_mask(self) -> Mask:
        """Raises `MaskPendingError` until `Matchers.catch_up` has brought it."""
        if not self._token_ids:
            if not self.grammar.first_mask:
                self.grammar.compile()
            return self.grammar.first_mask or Mask(b"", error=self.grammar.error)
        if self.mask is None:
            raise MaskPendingError
        return self.mask

    def advance_on(self, worker: SandboxProcess[MaskWorker]) -> Advance:
        start = self._sent if worker is self._worker else 0
        self._worker, self._sent = worker, len(self._token_ids)
        return Advance(self._number, self._token_ids[start:])


class Matchers:
    def __init__(self, tokenizer: str, size: int, end_ids: list[int]) -> None:
        self.behind = weakref.WeakSet[Matcher]()  # those that have no mask for their next token
        self._server = ForkServer(MaskWorker, tokenizer, size, end_ids)
        self._grammars: dict[str, _Grammar] = {}  # the least recently used first
        self._busy: dict[_Grammar, Callable[[], None]] = {}  # with what takes their masks
        self._numbers = count()
        self._lock = Lock()

    def prepare(self, text: str) -> None:
        """Compiles, beside the steps. A grammar that has failed gets another try."""
        with self._lock:
            if text in self._grammars and self._grammars[text].error:
                del self._grammars[text]
            grammar = self._use(text)
            grammar.awaited_until_s = time.monotonic() + _AWAITED_S
            unused = self._take_unused()
        for worker in unused:
            worker.kill()
        grammar.compile()

    def new(self, text: str) -> Matcher:
        with self._lock:
            grammar = self._use(text)
            matcher = Matcher(grammar, next(self._numbers), self)
            grammar.matchers.add(matcher)
            grammar.awaited_until_s = 0.0
        return matcher

    def catch_up(self) -> None:
        """Asks for all missing masks, and waits `WAIT_S` at most. Workers compute side by side."""
        if not (self._busy or self.behind):
            return
        start_s = time.monotonic()
        self._collect(list(self._busy), start_s + min(_LATE_WAIT_S, WAIT_S))
        groups: defaultdict[_Grammar, list[Matcher]] = defaultdict(list)
        for matcher in [each for each in self.behind if each.grammar not in self._busy]:
            groups[matcher.grammar].append(matcher)
            self.behind.remove(matcher)
        self._busy |= {grammar: grammar.begin(matchers) for grammar, matchers in groups.items()}
        self._collect(list(groups), start_s + WAIT_S)

    def _collect(self, grammars: list[_Grammar], deadline_s: float) -> None:
        for grammar in grammars:
            if grammar.has_answered(deadline_s - time.monotonic()):
                self._busy.pop(grammar)()

    def _use(self, text: str) -> _Grammar:
        known = self._grammars.pop(text, None)
        self._grammars[text] = known or _Grammar(text, self._server)
        return self._grammars[text]

    def _take_unused(self) -> list[SandboxProcess[MaskWorker]]:
        """Forgets the grammars that no sequence needs, but for the latest few."""
        unused, kept, size_bytes, now_s = [], 0, 0, time.monotonic()
        for text, grammar in reversed(list(self._grammars.items())):
            if grammar.matchers or grammar.awaited_until_s > now_s:
                continue
            kept += 1
            size_bytes += grammar.worker.grown_bytes if grammar.worker else 0
            if kept > _IDLE_WORKERS or size_bytes > _IDLE_BYTES:
                del self._grammars[text]
                unused += [grammar.worker] if grammar.worker else []
        return unused


def _reason(work: str, error: Exception) -> str:
    return f"{work} {error.reason}" if isinstance(error, SandboxError) else f"{work} failed"
