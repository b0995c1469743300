"""The attention back end for CPUs, whose kernels are in csrc/."""

from torch import Tensor

from baton import _native
from baton.kernels.attention.torch_backend import TorchBackend
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.metadata import QKV, AttentionMetadata, AttentionOptions, QKNorm

_NO_NORM = None, None, 0.0, 0.0, False


class CpuBackend(TorchBackend):
    """Runs grouped-query attention in C++, reading the blocks in place.

    MLA stays in torch, and so do the chunks in which tokens attend to later ones.
    """

    def write_kv(
        self,
        qkv: QKV,
        cache: Tensor,
        batch: AttentionMetadata,
        cos_sin: Tensor | None = None,
        interleaved: bool = False,
        qk_norm: QKNorm | None = None,
    ) -> None:
        query_weight, key_weight, eps, offset, norms_values = qk_norm or _NO_NORM
        cos_sin, angle_rows = batch.rope_rows(cos_sin)
        _native.rotate_and_store(
            buffer(qkv.queries),
            optional_buffer(qkv.keys),
            optional_buffer(qkv.values),
            buffer(cache),
            buffer(angle_rows),
            buffer(batch.slot_mapping),
            optional_buffer(cos_sin),
            interleaved,
            optional_buffer(query_weight),
            optional_buffer(key_weight),
            eps,
            offset,
            norms_values,
        )

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        options: AttentionOptions,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], options.value_dim)
        _native.paged_attention(
            buffer(out),
            buffer(queries),
            buffer(cache),
            buffer(batch.block_tables),
            buffer(batch.rows),
            buffer(batch.query_start_loc),
            buffer(batch.seq_lens),
            options.scale,
            options.window or 0,
            options.softcap or 0.0,
            optional_buffer(sinks),
        )
        if (lookahead := batch.lookahead) is not None:

            def looks_ahead(tokens: range) -> bool:
                return bool(lookahead[tokens.start : tokens.stop].any())

            self._attend_spans(out, queries, cache, batch, options, sinks, looks_ahead)
        return out
