"""The delay before a retry."""

import random


def jittered(delay_s: float) -> float:
    """Returns a random delay from `delay_s` up to half as much again.

    Callers that failed together then do not retry together. None retries sooner than `delay_s`,
    so it can be a server's `Retry-After`.
    """
    return random.uniform(delay_s, 1.5 * delay_s)
