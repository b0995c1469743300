"""Sizes, and how they are shown."""

GIB = 1 << 30


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.2f} GiB"


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
