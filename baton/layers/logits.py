"""What some families apply to the output of the LM head."""

from typing import NamedTuple

from torch import Tensor

from baton.kernels.logits import scale_logits


class LogitScaler(NamedTuple):
    """Multiplies logits by `scale`, and then replaces each x with softcap * tanh(x / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def forward(self, logits: Tensor) -> Tensor:
        """Changes [tokens, vocabulary] in place."""
        if self.scale == 1 and not self.softcap:
            return logits
        return scale_logits(logits, self.scale, self.softcap)
