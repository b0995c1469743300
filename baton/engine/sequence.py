"""One choice of one request, inside an engine."""

from baton.core.request import FinishReason, Request


class Sequence:
    def __init__(self, request: Request, max_len: int | None = None) -> None:
        """`max_len` ends the sequence sooner than its request would."""
        self.token_ids = list(request.token_ids)
        self.prompt_len = request.prompt_len
        self.params = request.params
        self.max_len = max_len or request.max_len

        self.row = -1  # its place in the runner's tables
        self.blocks: list[int] = []
        self.blocks_told = 0  # how many of them the runner knows
        self.computed = 0  # tokens whose KV is written, or will be by a launched step
        self.unseen = 0  # tokens that launched steps will sample
        self.steps_in_flight = 0
        self.released = False

        self.computed_prompt_tokens = 0
        self.preemptions = 0

    @property
    def known(self) -> int:
        return len(self.token_ids) + self.unseen

    @property
    def wanted(self) -> int:
        """Tokens to compute before the next can be sampled. Nothing follows the very last."""
        known = self.known
        return known - self.computed if known < self.max_len else 0

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.params.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.token_ids) >= self.max_len else None
