"""The limit on a process's open files, which is also its limit on connections."""

import resource
from contextlib import suppress

# Some systems allow a billion, and some libraries visit every possible descriptor.
_WANTED = 65_536
_MACOS_LIMIT = 10_240  # older versions refuse more, whatever the hard limit says


def raise_limit() -> int:
    """Raises the soft limit for this process and those that it starts, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED
    for wanted in (_WANTED, _MACOS_LIMIT):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if allowed > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return allowed
    return soft
