"""Divides a model's layers into cache groups, whose blocks all have one size.

The layers of a group are of one kind and share a block table. Any block of the pool can serve any
group, so no group runs out while another has room. For that, a kind with many layers is cut into
several groups: 8 full layers and 40 with a window become six groups of 8.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from baton.core.cache_kinds import KindManager, StateManager
from baton.core.pool_spec import pack_regions

# Each group adds a block table, and work for the scheduler at each block.
MAX_GROUPS = 16
# Divisions are compared by the bytes that a sequence of this many tokens holds.
_TYPICAL_TOKENS = 32_768
# Of the divisions that hold at most this many times the best one's bytes, the fewest groups win.
_TOLERANCE = 1.03


def assign_groups(
    kinds: Sequence[KindManager], sizes_bytes: Sequence[int], block_size: int
) -> list[int]:
    """Returns each layer's group, given its kind and the bytes that it has in a block.

    Group 0 is of the kind that keeps the most blocks, and recurrent states come last. Layers that
    are all of one kind form one group, whatever their sizes.
    """
    end = _TYPICAL_TOKENS // block_size + 1
    layers_by_kind: defaultdict[KindManager, list[int]] = defaultdict(list)
    for layer, kind in enumerate(kinds):
        layers_by_kind[kind].append(layer)
    if len(layers_by_kind) <= 1:
        return [0] * len(kinds)
    in_order = sorted(
        layers_by_kind,
        key=lambda k: (isinstance(k, StateManager), not k.keeps_all_blocks, k.first_needed(end)),
    )

    def divide(max_bytes: int) -> list[int]:
        groups, group = [0] * len(kinds), -1
        for kind in in_order:
            room_bytes = 0
            for layer in layers_by_kind[kind]:
                if sizes_bytes[layer] > room_bytes:
                    group, room_bytes = group + 1, max_bytes
                groups[layer] = group
                room_bytes -= sizes_bytes[layer]
        return groups

    def held_bytes(groups: list[int]) -> int:
        kind_by_group = dict(zip(groups, kinds, strict=True))
        blocks = sum(kind.num_held(end) for kind in kind_by_group.values())
        return blocks * sum(pack_regions(sizes_bytes, groups).row_bytes)

    limits = {
        total
        for layers in layers_by_kind.values()
        for total in accumulate(sizes_bytes[layer] for layer in layers)
    }
    max_groups = max(MAX_GROUPS, len(in_order))
    divisions = [each for each in map(divide, sorted(limits)) if max(each) < max_groups]
    least_bytes = min(map(held_bytes, divisions))
    return min(
        (each for each in divisions if held_bytes(each) <= _TOLERANCE * least_bytes), key=max
    )
