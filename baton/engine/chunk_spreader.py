"""The default chunk policy on a GPU, which spreads prompts over the steps of running decodes.

A decode step is bound by reading the weights, so its first few hundred prompt tokens cost little.
"""

from collections import deque
from collections.abc import Iterable

from baton.core.settings import Device, EngineSettings
from baton.engine.chunk_policy import ChunkPolicy, ScheduledSpans
from baton.engine.sequence import Sequence
from baton.engine.step import Step, StepTiming

_BACKLOG_DIVISOR = 3
_TOKEN_MULTIPLE = 256  # its multiples are sizes of CUDA graphs, up to the largest
_DRAFT_WINDOW_STEPS = 32
# On an H200, even a small chunk adds 30 us to a layer, and reading this much takes as long. With
# smaller layers, one more step with a chunk costs more than it saves.
_MIN_LAYER_SIZE_BYTES = 128 << 20


def spreads_prompts(
    engine: EngineSettings, device: Device, has_experts: bool, layer_size_bytes: int
) -> bool:
    """Returns whether a node spreads prompts, if it has no target for the time per token.

    A CPU is compute-bound at a few tokens, and each chunk would read all routed experts again.
    `layer_size_bytes` is one rank's weights divided by the number of layers.
    """
    is_large = layer_size_bytes >= _MIN_LAYER_SIZE_BYTES
    return engine.spread_prompts and device is Device.CUDA and is_large and not has_experts


def spread_prompt_tokens(decodes: int, backlog_tokens: int, multiple: int = _TOKEN_MULTIPLE) -> int:
    """Returns how many prompt tokens may join a step's decodes. It is at least 1.

    That is a third of the backlog, and as many more as bring the step to a multiple of `multiple`.
    """
    tokens = max(backlog_tokens // _BACKLOG_DIVISOR, 1)
    return tokens + -(decodes + tokens) % multiple


class ChunkSpreader(ChunkPolicy):
    """Limits the prompt tokens of a step with decodes to `spread_prompt_tokens`.

    A step with a chunk gets no drafts. So there is no limit while most other steps have drafts.
    """

    def __init__(self, multiple: int = _TOKEN_MULTIPLE) -> None:
        self._multiple = multiple
        self._had_drafts = deque[bool](maxlen=_DRAFT_WINDOW_STEPS)  # the steps without a chunk
        # The step that is being built, and the prompt tokens that it can still take, if limited.
        self._scheduled: ScheduledSpans | None = None
        self._tokens_left: int | None = None

    def chunk_size(
        self, start: int, max_size: int, scheduled: ScheduledSpans, running: Iterable[Sequence]
    ) -> int:
        if scheduled is not self._scheduled:  # the first chunk of a step
            self._scheduled, self._tokens_left = scheduled, self._limit(scheduled, running)
        if self._tokens_left is None:
            return max_size
        size = min(max_size, self._tokens_left)
        self._tokens_left -= size
        return size

    def observe(self, step: Step, timing: StepTiming) -> None:
        self._scheduled = None  # it would keep finished sequences in memory
        if step.has_drafts or step.spans[-1].size == 1:
            self._had_drafts.append(step.has_drafts)

    def _limit(self, scheduled: ScheduledSpans, running: Iterable[Sequence]) -> int | None:
        """Returns the most prompt tokens for a step that has no chunk yet, or None for any."""
        # A prompt's last token may be a span of its own, but no stream is waiting for that.
        has_decodes = any(span.start >= each.request.prompt_len for each, span in scheduled)
        if not has_decodes or 2 * sum(self._had_drafts) > len(self._had_drafts):
            return None
        # This counts what a preempted sequence computes again, and no sequence that cannot run.
        backlog = sum(tokens for each in running if (tokens := each.num_tokens_to_compute) > 1)
        return spread_prompt_tokens(len(scheduled), backlog, self._multiple)
