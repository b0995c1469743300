"""One version of a LoRA adapter as a single file, which is how routers and ranks keep it.

An archive is the size of `adapter_config.json` in 8 bytes, that file, and the safetensors file.
"""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from struct import Struct
from threading import Lock

from baton.core.adapters import CHUNK_BYTES
from baton.core.errors import BatonError

MAX_CONFIG_BYTES = 4 << 20
_HEADER = Struct("<Q")


def archive_header(config_bytes: int) -> bytes:
    """Returns the start of an archive whose config has this size."""
    if config_bytes > MAX_CONFIG_BYTES:
        raise BatonError(f"its config has {config_bytes:,} bytes, over {MAX_CONFIG_BYTES:,}")
    return _HEADER.pack(config_bytes)


class AdapterArchive:
    """An archive in a temporary file. It has no name, so it goes when its process ends.

    Every method may block on the disk, and any thread may call it.
    """

    def __init__(self) -> None:
        self.size_bytes = 0
        self._hash = sha256()
        self._lock = Lock()
        with _disk_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def append(self, data: bytes) -> None:
        with self._lock, _disk_errors():
            self._file.seek(self.size_bytes)
            self._file.write(data)
            self._file.flush()
            self._hash.update(data)
            self.size_bytes += len(data)

    def read_chunk(self, offset: int) -> bytes:
        with self._lock, _disk_errors():
            self._file.seek(offset)
            return self._file.read(CHUNK_BYTES)

    def files(self) -> tuple[bytes, memoryview]:
        """Returns the config, and a view of the weights that is read from disk as it is used."""
        with self._lock, _disk_errors():
            view = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        [config_bytes] = _HEADER.unpack_from(view)
        if (end := _HEADER.size + config_bytes) >= len(view):
            raise BatonError(f"no weights follow its config of {config_bytes:,} bytes")
        return bytes(view[_HEADER.size : end]), view[end:]

    def close(self) -> None:
        with self._lock, _disk_errors():
            self._file.close()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatonError(
            f"cannot keep it in the temporary folder: {error.strerror}; make room, or set TMPDIR"
        ) from error
