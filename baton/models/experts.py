"""A mixture of experts: a feed-forward layer of which each token takes a few parts."""

from collections.abc import Iterator

from torch import Tensor, nn

from baton.core.errors import BatonError
from baton.kernels.batch import PagedBatch, Routing
from baton.kernels.experts import mix_experts
from baton.kernels.routing import route
from baton.models.layers import Float32, Linear, SwiGLU, empty


class Float32Gate(Linear, Float32):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


class Experts(nn.Module):
    """SwiGLU layers, stacked. A checkpoint stores each projection of each apart."""

    def __init__(self, count: int, size: int, inner_size: int) -> None:
        super().__init__()
        self.gate_up_proj = empty(count, 2 * inner_size, size)
        self.down_proj = empty(count, size, inner_size)

    def pieces(self, stack: str) -> Iterator[tuple[str, Tensor]]:
        """Views of a stack, by their names in a checkpoint."""
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for expert, weight in enumerate(self.get_parameter(stack)):
            for part, piece in zip(parts, weight.chunk(len(parts)), strict=True):
                yield f"{expert}.{part}.weight", piece


class Mixture(nn.Module):
    def __init__(self, gate: Linear, routing: Routing, inner_size: int, shared: int = 0) -> None:
        """Every token also takes `shared` experts, which are stored as one wider layer."""
        super().__init__()
        count, size = gate.weight.shape
        if routing.top_k > (eligible := count // routing.groups * routing.top_groups):
            raise BatonError(
                f"config.json: a token cannot take {routing.top_k} of {eligible} experts"
            )
        self.gate = gate
        self.routing = routing
        self.experts = Experts(count, size, inner_size)
        self.shared_experts = SwiGLU(size, shared * inner_size, bias=False) if shared else None

    def correction(self) -> Tensor | None:
        """[experts]: added to the scores to choose experts, but not to weigh them."""
        return None

    def forward(self, x: Tensor, batch: PagedBatch) -> Tensor:
        choices = route(self.gate.forward(x), self.correction(), self.routing, batch)
        shared = self.shared_experts.forward(x) if self.shared_experts else None
        return mix_experts(x, self.experts.gate_up_proj, self.experts.down_proj, choices, shared)
