"""Packs a step's tokens into as few messages as possible."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from baton.core.messages import TokenBatch, TokenOutput
from baton.engine.outcomes import SampledToken
from baton.node.events import Send


def pack_tokens(samples: Iterable[tuple[str, int, SampledToken]]) -> Iterator[Send]:
    """Turns (router, attempt, token) triples into messages.

    Tokens with no finish reason and no log-probabilities share one `TokenBatch` for each router.
    The batches go first, so that a choice's last token follows its earlier ones.
    """
    batched: defaultdict[str, list[tuple[int, int, int, int]]] = defaultdict(list)
    separate = []
    for router, attempt, (sequence, token, position, finish_reason) in samples:
        [choice] = sequence.request.choices
        if finish_reason or token.logprobs:
            output = TokenOutput(attempt, position, token, finish_reason, choice)
            separate.append(Send(router, output))
        else:
            batched[router].append((attempt, position, token.id, choice))
    for router, rows in batched.items():
        yield Send(router, TokenBatch(*zip(*rows, strict=True)))
    yield from separate
