"""Byte sizes and integer rounding."""

GIB = 1 << 30


def gib(size_bytes: float) -> str:
    """Formats a size for a message, as in `1.50 GiB`."""
    return f"{size_bytes / GIB:,.2f} GiB"


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
