"""Times one layer's MLA decode kernel, against the time to read its cache once."""

from functools import partial

import torch

from baton.checkpoint.config import ModelConfig
from baton.core.settings import EngineSettings
from baton.core.units import ceil_div
from baton.kernels.attention.selector import select_backend
from baton.kernels.metadata import AttentionMetadata
from baton.models.deepseek_v3 import DeepseekV3Config
from baton_cli.bench.floors import Measurement
from baton_cli.launch.child_process import ParentPipe
from baton_cli.planner.entrypoints.costs import median_s, read_rate

_WORK = {"cuda": (64, 8192), "cpu": (4, 1024)}  # sequences and their length: far more than L2 holds
_RANKS = (1, 8)  # tensor-parallel sizes: the heads are divided, and the cache is read whole
_RUNS = 50


def main(parent: ParentPipe, model: ModelConfig, engine: EngineSettings) -> None:
    parent.exit_with_parent()
    config, block_size = model.parse(DeepseekV3Config), engine.block_size
    device, dtype = torch.device(engine.device), getattr(torch, engine.dtype)
    spans, length = _WORK[device.type]
    read_bytes_per_s, blocks = read_rate(device), spans * ceil_div(length, block_size)
    random = partial(torch.randn, dtype=dtype, device=device)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    cache = random(blocks, 1, 1, block_size, config.attention_spec.head_dim)
    batch = AttentionMetadata(
        positions=ints([length - 1] * spans),
        slot_mapping=ints([-1] * spans),
        block_tables=torch.randperm(blocks, dtype=torch.int32, device=device).view(spans, -1),
        rows=ints(range(spans)),
        query_start_loc=ints(range(spans + 1)),
        seq_lens=ints([length] * spans),
        counts=ints([spans, spans]),
        max_short_spans=spans,
        short_span_len=1,
        chunks=(),
    )
    read_bytes, rows = spans * length * cache[0, 0, 0, 0].nbytes, []
    for heads in (ceil_div(config.num_attention_heads, ranks) for ranks in _RANKS):
        queries = random(spans, heads, config.kv_lora_rank), random(spans, heads, config.rotary_dim)
        attend = partial(
            select_backend(device).attend_latent, *queries, cache, batch, config.softmax_scale
        )
        time_s = median_s(attend, device, _RUNS)
        work = f"Latent attention: {heads} heads, batch {spans} at {length:,}"
        rows.append(Measurement(work, 1e3 * time_s, 1e3 * read_bytes / read_bytes_per_s))
    parent.send(rows)
