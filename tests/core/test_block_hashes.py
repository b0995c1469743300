"""What a block's hash depends on."""

from dataclasses import replace

from baton.core.block_hashes import BlockHashes
from baton.core.kv import Fingerprint
from baton.core.request import MediaItem
from tests.support.fakes import LAYOUT, request


def test_an_image_changes_the_hashes_from_the_first_block_that_it_touches():
    def hashes(digest):
        wanted = replace(request(16, 1), media=(MediaItem(digest * 32, 7, 10),))
        return BlockHashes(Fingerprint("", LAYOUT), wanted).for_blocks(wanted.token_ids, range(4))

    assert [a == b for a, b in zip(hashes(b"a"), hashes(b"b"), strict=True)] == [True] + [False] * 3
