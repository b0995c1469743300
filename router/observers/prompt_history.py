"""Remembers a router's recent requests as hashes, and finds those most like a new prompt."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from dataclasses import dataclass, replace
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from cachetools import FIFOCache

from baton.core.kv import REWRITTEN_TOKENS
from router.observers.prompt_hashes import (
    SEGMENT_TOKENS,
    PromptHashes,
    key_prefix,
    key_tokens,
    shared_tokens,
)

MAX_HISTORY_BYTES = 32 << 20
# What a request counts as besides its key. It also limits their number, and so an insertion's cost.
_OVERHEAD_BYTES = 1024
_MAX_OPENINGS = 32_768
_MAX_DIVERGENCES = 4096
_MAX_TIES = 8  # on each side of a prompt's place in the order
_by_key = attrgetter("key")


class Turn(NamedTuple):
    """Where a prompt and its answer end."""

    stable_tokens: int  # the prompt without its last tokens, which a chat's next turn may rewrite
    end_hash: bytes  # of the segment before that position
    num_tokens: int  # with the answer, in full segments

    def is_continued_by(self, prompt: PromptHashes, num_shared: int) -> bool:
        """Whether `prompt`, whose first segments are equal, begins with this turn's prompt."""
        is_shared = self.stable_tokens <= min(num_shared + SEGMENT_TOKENS - 1, prompt.num_tokens)
        return is_shared and self.end_hash == prompt.hash_before(self.stable_tokens)


@dataclass(frozen=True, slots=True, eq=False)
class PastRequest:
    """What is remembered of one prompt, and of one answer to it."""

    key: bytes  # of the tokens whose KV it left behind
    weights: str
    state_tokens: tuple[int, ...]  # where it is known to have left a recurrent state
    turn: Turn
    previous_turn: Turn | None  # which other chats may continue too, as rollouts do


class Match(NamedTuple):
    """The longest prefix that a prompt shares with past requests, and some of those that do."""

    num_tokens: int
    requests: list[PastRequest]

    def continued_turns(self, prompt: PromptHashes) -> list[Turn]:
        """Returns the turns to which the prompt only appends, whatever it has for their answers."""
        turns = {past.turn for past in self.requests}
        previous = (past.previous_turn for past in self.requests if past.previous_turn)
        turns.update(t for t in previous if self.num_tokens <= t.num_tokens + SEGMENT_TOKENS)
        return [turn for turn in turns if turn.is_continued_by(prompt, self.num_tokens)]


class PromptHistory:
    """Keeps past requests in the order of their keys, and forgets the oldest first.

    A conversation takes one entry, since each turn replaces the one that it continues. Every prompt
    that it is given must have at least one segment.
    """

    def __init__(self, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._weights = ""
        self._current: list[PastRequest] = []  # since the weights last changed
        self._earlier: list[PastRequest] = []
        self._by_age: OrderedDict[PastRequest, None] = OrderedDict()
        # The first segment of the last prompt that had each opening.
        self._openings: OrderedDict[int, bytes] = OrderedDict()
        # For a prefix after which prompts diverge: the token checks of the last one that did.
        self._divergences: FIFOCache[bytes, bytes] = FIFOCache(_MAX_DIVERGENCES)

    def matches(self, prompt: PromptHashes) -> tuple[Match, Match]:
        """Returns the best match since the weights last changed, and the best from before."""
        return _best_match(self._current, prompt.key), _best_match(self._earlier, prompt.key)

    def add_prompt(
        self, prompt: PromptHashes, weights: str, state_tokens: tuple[int, ...]
    ) -> PastRequest:
        """Remembers a prompt that has just been computed."""
        if weights != self._weights:
            self._earlier = sorted(self._earlier + self._current, key=_by_key)
            self._weights, self._current = weights, []
        first_segment = key_prefix(prompt.key, SEGMENT_TOKENS)
        for opening in prompt.openings():
            self._openings[opening] = first_segment
            self._openings.move_to_end(opening)
        while len(self._openings) > _MAX_OPENINGS:
            self._openings.popitem(last=False)
        stable_tokens = max(prompt.num_tokens - REWRITTEN_TOKENS, SEGMENT_TOKENS)
        turn = Turn(stable_tokens, prompt.hash_before(stable_tokens), key_tokens(prompt.key))
        match = _best_match(self._current, prompt.key)
        earlier = [t for t in match.continued_turns(prompt) if t.stable_tokens < stable_tokens]
        for other in match.requests:
            if other.turn in earlier:
                self._remove(other)
        past = PastRequest(prompt.key, weights, state_tokens, turn, max(earlier, default=None))
        self._add(past)
        return past

    def add_answer(self, past: PastRequest, key: bytes) -> None:
        """Remembers an answer to a remembered prompt. `key` covers both."""
        if key != past.key:
            if past in self._by_age:
                self._remove(past)
            turn = past.turn._replace(num_tokens=key_tokens(key))
            self._add(replace(past, key=key, turn=turn))

    def divergence(self, prompt: PromptHashes) -> int | None:
        """Returns the start of the segment in which the prompt first differs from a similar one.

        Returns None if no prompt is similar, or if this one only adds to it or ends earlier.
        """
        match = max(self.matches(prompt), key=attrgetter("num_tokens"))
        if not match.num_tokens:
            first_segment, openings = key_prefix(prompt.key, SEGMENT_TOKENS), self._openings
            found = [openings[each] for each in prompt.shifted_openings() if each in openings]
            return 0 if found and first_segment not in found else None
        if match.num_tokens == key_tokens(prompt.key) or match.continued_turns(prompt):
            return None
        return match.num_tokens

    def locate(self, prompt: PromptHashes, start: int) -> int:
        """Returns the first token that differs from the last prompt that diverged in this segment.

        Returns `start` if none did. Token checks would give a whole prompt away, so they are kept
        only for this segment. Each prompt replaces them, so a client cannot try guesses on them.
        """
        place = blake2b(key_prefix(prompt.key, start), digest_size=16).digest()
        ours = prompt.token_checks(start)
        theirs, self._divergences[place] = self._divergences.get(place, ours), ours
        return start + next((at for at, check in enumerate(ours) if check != theirs[at]), 0)

    def _add(self, past: PastRequest) -> None:
        requests = self._current if past.weights == self._weights else self._earlier
        place = bisect_right(requests, past.key, key=_by_key)
        requests.insert(place, past)
        self._by_age[past] = None
        self.size_bytes += len(past.key) + _OVERHEAD_BYTES
        if place and (last := requests[place - 1]).key == past.key and last.turn == past.turn:
            self._remove(last)
        while self.size_bytes > self._max_bytes:
            self._remove(next(iter(self._by_age)))

    def _remove(self, past: PastRequest) -> None:
        del self._by_age[past]
        self.size_bytes -= len(past.key) + _OVERHEAD_BYTES
        for requests in (self._current, self._earlier):
            start = bisect_left(requests, past.key, key=_by_key)
            equal = requests[start : bisect_right(requests, past.key, start, key=_by_key)]
            if past in equal:
                del requests[start + equal.index(past)]


def _best_match(requests: list[PastRequest], key: bytes) -> Match:
    """In sorted keys, the longest shared prefix is with a neighbour of the place of `key`."""
    place = bisect_right(requests, key, key=_by_key)
    neighbours = requests[max(place - 1, 0) : place + 1]
    if not (num_tokens := max((shared_tokens(key, past.key) for past in neighbours), default=0)):
        return Match(0, [])
    prefix = key_prefix(key, num_tokens)
    near = requests[max(place - _MAX_TIES, 0) : place + _MAX_TIES]
    return Match(num_tokens, [past for past in near if past.key.startswith(prefix)])
