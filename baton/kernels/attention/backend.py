"""The interface that every attention back end implements."""

from abc import ABC, abstractmethod

from torch import Tensor

from baton.kernels.metadata import AttentionMetadata, QKNorm

# The sizes that all back ends support. Each is a multiple of DIM_MULTIPLE.
DIM_MULTIPLE = 8
MAX_HEAD_DIM = 256
MAX_KV_LORA_RANK = 512
MAX_MLA_ROPE_DIM = 64


class AttentionBackend(ABC):
    """Writes a batch's KV into the paged cache, and computes causal attention over that cache.

    `cache` is always one layer's, as `baton.kernels.kv_layout` lays it out. `cos_sin` is RoPE's
    table, [positions, 2, rotary_dim / 2] in float32. RoPE rotates pairs of neighbouring elements
    if `interleaved` (as in GPT-J), and otherwise one element from each half (as in GPT-NeoX).
    """

    uses_shared_prefixes = False  # whether `attend` gains from a batch's `shared_prefixes`

    @abstractmethod
    def write_kv(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        qk_norm: QKNorm | None,
        interleaved: bool,
    ) -> None:
        """Applies RoPE to the queries and keys in place, and writes keys and values to their slots.

        With an FP8 cache, the keys and values in `qkv` are replaced by their quantized values too,
        so `attend` may read either.

        qkv: [tokens, heads + 2 * kv_heads, head_dim]
        """

    @abstractmethod
    def attend(self, qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        """Attends from each token to its sequence up to itself, after `write_kv`.

        Scores are scaled by 1 / sqrt(head_dim). Returns [tokens, heads, head_dim].
        """

    @abstractmethod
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
        """Applies RoPE to MLA's queries in place, and writes each token's cache entry.

        The entry is the latent after an RMS norm, and then the shared key after RoPE.

        queries: [tokens, heads, nope_dim + rotary_dim]
        latent_kv: [tokens, kv_lora_rank + rotary_dim]
        norm_weight: [kv_lora_rank]
        """

    @abstractmethod
    def attend_latent(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        """Computes MLA in its absorbed form, after `write_latent_kv`.

        For all heads, the key is a whole cache entry and the value is that entry's latent.

        q_latent, q_rope: [tokens, heads, kv_lora_rank or rotary_dim]. Only the last dimension has
            to be contiguous.
        Returns [tokens, heads, kv_lora_rank].
        """
