"""Chooses which of the two nodes of a hand-off may evict the prompt early.

Both get the prompt's blocks. If both kept them, their pools would cache no more than one does.
"""

from baton.core.node import NodeRole
from router.placement.nodes import NodeView

# The prompt's next use may have to fetch it from the other node. That must be measured to take at
# most this share of the time to compute it.
MAX_READ_SHARE = 0.25


def choose_copy_holder(prefill: NodeView, decode: NodeView) -> NodeRole | None:
    """Returns the node whose cache reaches back less far, or None if both should keep the prompt.

    The other would have kept it longer in any case, and the two caches' ages grow alike.
    """
    if prefill.read_share is None or prefill.read_share > MAX_READ_SHARE:
        return None
    # A window or a recurrent state is of use only together with the blocks before it.
    if not prefill.info.fingerprint.layout.keeps_all_blocks:
        return None
    # A store has every block, unless a node evicts one before it has written it.
    if any(each.info.has_kv_store or not each.info.caches_prefixes for each in (prefill, decode)):
        return None
    is_prefill_older = prefill.status.cache_age_s > decode.status.cache_age_s
    return NodeRole.DECODE if is_prefill_older else NodeRole.PREFILL
