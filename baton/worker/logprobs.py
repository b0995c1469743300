"""Log-probabilities: computed on the device, and read on the host once they have arrived."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.core.request import Logprobs
from baton.kernels.metadata import SamplingMetadata

_SORTED_ROWS = 32  # at once: a sort takes several times its input's memory


class Scores:
    def __init__(self, logits: Tensor, token_ids: Tensor, tops: Sequence[int | None]) -> None:
        """Queues the work and the copies. A row whose `top` is None gets no log-probabilities."""
        self._tops = tops
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        chosen = logprobs.gather(1, token_ids[:, None].long())
        top = logprobs.topk(max(count or 0 for count in tops))
        columns = chosen[:, 0], top.indices, top.values, (logprobs > chosen).count_nonzero(1) + 1
        self._on_host = [column.to("cpu", non_blocking=True) for column in columns]

    def read(self) -> list[Logprobs | None]:
        columns = (column.tolist() for column in self._on_host)
        return [
            None if top is None else Logprobs(chosen, tuple(ids[:top]), tuple(values[:top]), rank)
            for top, chosen, ids, values, rank in zip(self._tops, *columns, strict=True)
        ]


def as_sampled(logits: Tensor, params: SamplingMetadata) -> Tensor:
    """The logits that a token is drawn from: at the temperature, and within top-k and top-p."""
    slices = [slice(at, at + _SORTED_ROWS) for at in range(0, len(logits), _SORTED_ROWS)]
    return torch.cat(
        [_filter(logits[rows], *(p[rows, None] for p in params[:3])) for rows in slices]
    )


def _filter(logits: Tensor, temperature: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    is_greedy = temperature == 0  # it has neither
    scaled = logits / temperature.where(~is_greedy, 1.0)
    ordered = scaled.sort(descending=True).values
    last = top_k.where(top_k > 0, logits.shape[1]).long() - 1
    shares = ordered.where(ordered >= ordered.gather(1, last), -torch.inf).softmax(-1)
    too_few = (shares.cumsum(-1) < top_p).sum(1, keepdim=True)
    lowest = ordered.gather(1, last.where(top_p >= 1, last.minimum(too_few)))
    return scaled.where(is_greedy | (scaled >= lowest), -torch.inf)
