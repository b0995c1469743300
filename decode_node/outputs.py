"""Packs a step's tokens into as few messages as it can."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from baton.core.messages import TokenBatch, TokenOutput
from baton.engine.outcomes import SampledToken
from baton.node.events import Send


def pack(samples: Iterable[tuple[str, int, SampledToken]]) -> Iterator[Send]:
    """Takes each sample with its router and attempt.

    Bare tokens share a message. It goes first, since a choice's last token is not bare.
    """
    bare: defaultdict[str, list[tuple[int, int, int, int]]] = defaultdict(list)
    others = []
    for router, attempt, (sequence, token, position, finish_reason) in samples:
        [choice] = sequence.request.choices
        if finish_reason or token.logprobs:
            others.append(
                Send(router, TokenOutput(attempt, position, token, finish_reason, choice))
            )
        else:
            bare[router].append((attempt, position, token.id, choice))
    for router, rows in bare.items():
        yield Send(router, TokenBatch(*zip(*rows, strict=True)))
    yield from others
