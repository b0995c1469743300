"""The attention back end for CUDA, whose kernels are in `baton.kernels.cuda`."""

from torch import Tensor

from baton.kernels.attention.backend import AttentionBackend
from baton.kernels.cuda.attention import paged_attention
from baton.kernels.cuda.mla import mla_attention
from baton.kernels.cuda.mla_rope import rotate_and_store_latent
from baton.kernels.cuda.rope import rotate_and_store
from baton.kernels.metadata import AttentionMetadata, QKNorm


class TritonBackend(AttentionBackend):
    """Runs Baton's Triton kernels.

    It never reads a tensor on the host, so every call can be captured in a CUDA graph.
    """

    uses_shared_prefixes = True

    def write_kv(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        qk_norm: QKNorm | None,
        interleaved: bool,
    ) -> None:
        rotate_and_store(qkv, cos_sin, cache, batch, qk_norm, interleaved)

    def attend(self, qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        return paged_attention(qkv, cache, batch)

    def write_latent_kv(
        self,
        queries: Tensor,
        latent_kv: Tensor,
        norm_weight: Tensor,
        eps: float,
        cos_sin: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        interleaved: bool,
    ) -> None:
        rotate_and_store_latent(
            queries, latent_kv, norm_weight, eps, cos_sin, cache, batch, interleaved
        )

    def attend_latent(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        return mla_attention(q_latent, q_rope, cache, batch, scale)
