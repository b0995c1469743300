"""Version 1 of the format, as docs/kv-store.md describes it.

`sample/` has a model, and the entries that version 1 wrote for the prompt 1, 2, ..., 35. It must
never be written again: if a test fails on it, every existing store has changed its meaning.
"""

import os
import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest
from xxhash import xxh3_64_intdigest

from baton.core.block_hashes import BlockHashes
from baton.core.errors import BatonError
from baton.core.kv import CacheSpec, Fingerprint, KVLayout
from baton.core.settings import EngineSettings
from baton.core.shard import UNSHARDED
from baton.kv_store.blocks import BlockStore
from baton.kv_store.folder import FolderBackend
from tests.support.fakes import request

SAMPLE = Path(__file__).with_name("sample")
CHECKPOINT = "abb0162be303a34d"
LAYOUT = KVLayout.of([CacheSpec(2, 16)] * 2, 16, "float32", 4)
FINGERPRINT = Fingerprint(CHECKPOINT, LAYOUT)


def keys_of(fingerprint=FINGERPRINT):
    wanted = request(35, 1)
    return BlockHashes(fingerprint, wanted).for_blocks(wanted.token_ids, range(2))


def path_of(folder, key):
    return folder / "baton-kv-v1" / CHECKPOINT / key.hex()[:2] / f"{key.hex()}.0-2"


def test_the_sample_has_the_documented_names_and_headers():
    for key in keys_of():
        data = (path := path_of(SAMPLE, key)).read_bytes()
        numbers = [int.from_bytes(data[start : start + 8], "little") for start in (8, 16, 24)]
        assert data[:8] == b"BATON-KV"
        assert numbers == [1, 2 * 2 * 2 * 16 * 16 * 4, xxh3_64_intdigest(data[64:])]
        assert data[32:64] == sha256(path.name.encode()).digest()


def test_keys_cover_all_of_the_fingerprint_but_the_protocol():
    assert keys_of(replace(FINGERPRINT, protocol=99)) == keys_of()
    changes = [{name: "x"} for name in ("checkpoint", "weights", "drafter", "implementation")]
    changes += [{"layout": LAYOUT.in_fp8()}, {"layout": replace(LAYOUT, dtype="int32")}]
    changes += [{"layout": replace(LAYOUT, specs=(CacheSpec(2, 16, window=64),))}]
    keys = {keys_of(replace(FINGERPRINT, **change))[0] for change in [{}, *changes]}
    assert len(keys) == 1 + len(changes)


def flipped(at):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[at] ^= 1
        path.write_bytes(data)

    return damage


def replaced(make):
    def damage(path, other):
        path.unlink()
        make(path, other)

    return damage


DAMAGE = {
    "magic": flipped(0),
    "version": flipped(8),
    "body": flipped(-1),
    "empty": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, _: os.truncate(path, 5000),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"\n"),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another-entry": lambda path, other: shutil.copy(other, path),
    "link": replaced(Path.symlink_to),
    "pipe": replaced(lambda path, _: os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_foreign_entry_is_a_miss_that_is_counted_once(tmp_path, damage):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    first, second = (path_of(tmp_path, key) for key in keys_of())
    damage(first, second)
    store = BlockStore(FolderBackend(str(tmp_path), CHECKPOINT, 1 << 20), LAYOUT, UNSHARDED)
    slots = [memoryview(bytearray(64 + LAYOUT.block_bytes())) for _ in range(2)]
    assert store.read(keys_of(), slots) == ([False, True], 1)
    assert slots[1] == second.read_bytes()
    assert store.touch(keys_of()) == [False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_store": "s3://bucket"}, "give a folder, or mooncake://HOST:PORT"),
        ({"kv_store": "mooncake://host"}, "give a folder, or mooncake://HOST:PORT"),
        ({"kv_store": "mooncake:/host:1"}, "give a folder, or mooncake://HOST:PORT"),
        ({"kv_store": "mooncake://host:port"}, "give a folder, or mooncake://HOST:PORT"),
        ({"kv_store_size": 1}, "needs a store"),
        ({"kv_store": "kv", "kv_store_size": 0}, "is 0"),
        ({"kv_store": "kv", "kv_store_size": float("nan")}, "is nan"),
        ({"kv_store": "kv", "enable_prefix_caching": False}, "needs the prefix cache"),
    ],
)
def test_settings_that_name_no_usable_store_are_refused(settings, message):
    with pytest.raises(BatonError, match=message):
        EngineSettings(**settings)
