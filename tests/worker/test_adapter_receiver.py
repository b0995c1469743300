"""An archive's way into a rank, in chunks."""

from hashlib import sha256

import pytest

from baton.checkpoint.adapter_archive import archive_header
from baton.core.adapters import AddAdapter, ReadAdapter, RemoveAdapter, WriteAdapter
from baton.core.errors import BatonError
from baton.worker.adapter_receiver import AdapterReceiver

ARCHIVE = archive_header(2) + b"{}weights"
DIGEST = sha256(ARCHIVE).hexdigest()


class Store(dict):
    def add(self, digest, config, weights):
        self[digest] = config, bytes(weights)

    def remove(self, digest):
        self.pop(digest, None)


def test_an_archive_is_added_only_if_it_has_its_digest():
    receiver = AdapterReceiver(store := Store(), keeps_archives=True)

    def send(data):
        for offset in (0, 9):
            receiver.run(WriteAdapter(0, DIGEST, offset, data[offset : offset + 9]))
        receiver.run(AddAdapter(0, DIGEST))

    with pytest.raises(BatonError, match="digest"):
        send(ARCHIVE.replace(b"w", b"x"))
    assert not store
    receiver.run(RemoveAdapter(DIGEST))
    send(ARCHIVE)
    assert store == {DIGEST: (b"{}", b"weights")}
    assert receiver.run(ReadAdapter(0, DIGEST, 3)).chunk == ARCHIVE[3:]
    receiver.run(RemoveAdapter(DIGEST))
    assert not store
