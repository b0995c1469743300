"""Computes the SHA-256 of a checkpoint's weight files, reusing hashes that are already known."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from baton.checkpoint.weights import weight_file_names
from baton.core.errors import BatonError

SHA256 = re.compile("[0-9a-f]{64}")
# A smaller file is hashed every time, which takes a few hundredths of a second.
REMEMBERED_BYTES = 64 << 20
# Some file systems keep a file's times in whole seconds.
_TIME_RESOLUTION_S = 1.0
_LOCK_TIMEOUT_S = 600
_MAX_THREADS = 16


class WeightsDigest:
    """Hashes a folder's weight files in background threads, while the caller loads them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._versions = _versions(folder)
        files = [(folder / name, version) for name, version in self._versions.items()]
        # Unlike those of concurrent.futures, these threads do not hold up the process's exit.
        self._threads = ThreadPool(min(len(files), _MAX_THREADS) or 1)
        self._digests = self._threads.starmap_async(_file_digest, files, chunksize=1)
        self._threads.close()

    def result(self) -> str:
        """Waits for the digest. Raises if a file has changed since the hashing began."""
        with _reading(self._folder):
            digests = dict(zip(self._versions, self._digests.get(), strict=True))
        if _versions(self._folder) != self._versions:
            raise BatonError(f"the weights in {self._folder} changed while they were being read")
        return combine(digests)


def weights_digest(folder: Path) -> str:
    return WeightsDigest(folder).result()


def combine(file_digests: Mapping[str, str]) -> str:
    """Returns one digest for a checkpoint, given that of each weight file by its name."""
    return hashlib.sha256(json.dumps(file_digests, sort_keys=True).encode()).hexdigest()


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatonError(f"cannot read {error.filename or folder}: {error.strerror}") from error


def _versions(folder: Path) -> dict[str, str]:
    """Returns, for each weight file, a text that changes whenever the file is written.

    It includes the change time, which `cp -p` and `touch` cannot set back.
    """
    with _reading(folder):
        stats = {name: (folder / name).stat() for name in weight_file_names(folder)}
    return {
        name: f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        for name, stat in stats.items()
    }


def _file_digest(path: Path, version: str) -> str:
    if digest := _downloaded_digest(path):
        return digest
    return _hash(path) if path.stat().st_size < REMEMBERED_BYTES else _cached_digest(path, version)


def _downloaded_digest(path: Path) -> str | None:
    """Returns the SHA-256 of a file in the hub's cache, where a blob is named after its hash.

    The link is made after the download, so a blob that is newer than its link has been changed.
    """
    if not path.is_symlink():
        return None
    blob = path.readlink()
    is_blob = blob.parent.name == "blobs" and SHA256.fullmatch(blob.name)
    return blob.name if is_blob and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns else None


@lru_cache(1024)  # for a host whose cache folder cannot be written
def _cached_digest(path: Path, version: str) -> str:
    """Hashes each version of a file once for all processes, with a record in the hub's cache."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    record = Path(constants.HF_ASSETS_CACHE, "baton", "sha256", name)
    with ExitStack() as stack:
        with suppress(OSError):  # there is no record yet, or no place for one, or the lock is stuck
            stack.enter_context(FileLock(record.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S))
            recorded_version, _, digest = record.read_text().partition(" ")
            if recorded_version == version and SHA256.fullmatch(digest):
                return digest
        # A second write within the same tick of the file's clock would leave its version as it is.
        age_s = max(time.time() - path.stat().st_ctime, 0)
        time.sleep(max(_TIME_RESOLUTION_S - age_s, 0))
        digest = _hash(path)
        with suppress(OSError):
            record.write_text(f"{version} {digest}")
        return digest


def _hash(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
