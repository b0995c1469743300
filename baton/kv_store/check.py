"""Checks the value of `--kv-store` before a node starts."""

import errno
import logging
import os
import subprocess
import sys
from multiprocessing import TimeoutError as NoResultError
from multiprocessing.pool import ThreadPool

from baton.core.errors import BatonError
from baton.core.kv_store import mooncake_master
from baton.kv_store.folder import make_root

log = logging.getLogger(__name__)

_CHECK_TIMEOUT_S = 5.0
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EROFS)


def check_location(location: str) -> None:
    """Raises if the store cannot work as it was given. One that is only down is no error."""
    if mooncake_master(location):
        _check_mooncake()
        return
    threads = ThreadPool(1)  # its thread does not hold up the process's exit, if the folder hangs
    result = threads.apply_async(make_root, [os.path.expanduser(location)])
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


def _check_mooncake() -> None:
    # In another process, to keep its native libraries out of this one.
    command = [sys.executable, "-P", "-c", "import mooncake.store"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise BatonError(
            f"--kv-store cannot load Mooncake ({reason}); run pip install 'baton-serve[mooncake]', "
            "and install libibverbs, libcurl and libnuma"
        )
    log.warning(
        "Mooncake's client listens on every interface, with no authentication, and KV reveals "
        "prompts; use it only on a private network"
    )
