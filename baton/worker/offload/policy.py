"""Works out when swapping KV to the host beats computing it again, for one model and device."""

from math import ceil

from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.settings import Device, EngineSettings
from baton.kv_cache.tiers.host import SwapPolicy
from baton.models import flops
from baton.models.base import CausalLM

# FLOPs in the time that one byte is swapped. An H100 prefills at 580 TFLOP/s and copies 53 GB/s.
_FLOPS_PER_BYTE = {Device.CUDA: 10_000, Device.CPU: 10}


def swap_policy(
    model: CausalLM, layout: KVLayout, limits: Limits, settings: EngineSettings
) -> SwapPolicy:
    """Returns the host tier's policy, which keeps one step's blocks free."""
    copies = 1 if settings.enable_prefix_caching else 2  # a cache saves what it evicts anyway
    groups = len(layout.groups)
    token_bytes = groups * layout.block_bytes(model.group.shard) / layout.block_size
    swap_flops = copies * token_bytes * _FLOPS_PER_BYTE[settings.device]
    # In a sequence of n tokens, the average one attends to n / 2. A window makes both
    # computing and swapping cheaper, and is left out.
    min_tokens = 2 * (swap_flops - flops.per_token(model).total()) / flops.per_query_key_pair(model)
    step_blocks = groups * layout.blocks_for(limits.max_num_batched_tokens)
    return SwapPolicy(step_blocks, max(ceil(min_tokens), 0))
