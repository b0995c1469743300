"""Checks `--kv-store` and `--kv-store-size` before a node uses them."""

import errno
import logging
import os
import subprocess
import sys
from multiprocessing import TimeoutError as NoResultError
from multiprocessing.pool import ThreadPool
from urllib.parse import urlsplit

from baton.core.addresses import is_loopback
from baton.core.errors import BatonError
from baton.core.kv_store import mooncake_master
from baton.core.units import gib
from baton.kv_store.folder import make_root, room_bytes

log = logging.getLogger(__name__)

_CHECK_TIMEOUT_S = 5.0
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EROFS)


def check_location(location: str, size_bytes: int) -> None:
    """Raises if the store cannot work as it was given. One that is only down is no error."""
    if mooncake_master(location):
        _check_mooncake()
        return
    threads = ThreadPool(1)  # its thread does not hold up the process's exit, if the folder hangs
    result = threads.apply_async(_check_folder, [os.path.expanduser(location), size_bytes])
    threads.close()
    try:
        result.get(_CHECK_TIMEOUT_S)
    except NoResultError:
        log.warning("--kv-store %s does not answer; starting without it", location)
    except OSError as error:
        reason = "it is a file" if error.errno == errno.EEXIST else error.strerror or error
        problem = f"cannot write to --kv-store {location}: {reason}"
        if error.errno not in _MAY_PASS:
            raise BatonError(f"{problem}; give a folder that this user may write to") from error
        log.warning("%s", problem)


def check_mooncake_host(location: str, lent_bytes: int, own_host: str) -> None:
    """Checks the host by which other clients of a Mooncake Store would reach this node."""
    if not is_loopback(own_host):
        log.warning(
            "the Mooncake client of each rank listens on every interface, not only on %s, and has "
            "no authentication; KV reveals prompts, so keep these hosts on a private network",
            own_host,
        )
    elif lent_bytes and not is_loopback(urlsplit(location).hostname or ""):
        raise BatonError(
            f"this node listens only on {own_host}, so other clients of {location} could not reach "
            "the memory that it lends; drop --kv-store-size, or use baton node with --host"
        )


def _check_folder(folder: str, size_bytes: int) -> None:
    make_root(folder)
    if (room := room_bytes(folder)) < size_bytes:
        log.warning(
            "--kv-store-size is %s, but the disk of %s has room for %s; the store will fill it, "
            "and then keep nothing new, unless you lower that",
            gib(size_bytes),
            folder,
            gib(room),
        )


def _check_mooncake() -> None:
    # In another process, to keep its native libraries out of this one.
    command = [sys.executable, "-P", "-c", "import mooncake.store"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise BatonError(
            f"--kv-store cannot load Mooncake ({reason}); run pip install 'baton-serve[mooncake]', "
            "and install libibverbs, libcurl and libnuma"
        )
