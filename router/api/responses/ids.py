"""The ids of responses and their items. An item's id says which response holds the item."""

import re
import secrets

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{16}")


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def new_item_id(prefix: str, response_id: str) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{secrets.token_hex(8)}"


def response_id_of(item_id: str) -> str | None:
    """Returns None for an id that a client or another server made."""
    match = _ITEM_ID.fullmatch(item_id)
    return f"resp_{match[1]}" if match else None
