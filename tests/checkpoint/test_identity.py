"""What tells one checkpoint from another, and how few bytes are read to find out."""

import hashlib
import os
import shutil

import pytest
from huggingface_hub import constants

from baton.checkpoint import digests, hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.digests import WeightsDigest, weights_digest
from baton.checkpoint.identity import checkpoint_settings, find_checkpoint
from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import WeightsInfo
from baton.core.errors import BatonError
from baton.core.settings import Quantization


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """The files that are read, with a cache of digests that even tiny files go into."""
    paths, hash_file = [], digests._hash
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(digests, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(digests, "_TIME_RESOLUTION_S", 0.05)
    monkeypatch.setattr(digests, "_hash", lambda path: paths.append(path) or hash_file(path))
    return paths


def flip_a_bit(path, at):
    """Leaves the file's size and modification time as they were."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_digest_follows_every_byte_and_not_the_place(tiny_model, folder):
    path, seen = folder / "model.safetensors", [weights_digest(folder)]
    assert seen == [weights_digest(tiny_model)]
    for at in range(-1, -path.stat().st_size, -49_999):
        flip_a_bit(path, at)
        seen.append(weights_digest(folder))
    assert len(set(seen)) == len(seen) > 5


def test_a_file_is_read_once_until_it_is_written_again(folder, hashed):
    first = weights_digest(folder)
    digests._cached_digest.cache_clear()  # as in another process
    assert (weights_digest(folder), len(hashed)) == (first, 1)
    flip_a_bit(folder / "model.safetensors", -1)
    assert weights_digest(folder) != first


def test_a_cache_folder_that_cannot_be_made_is_done_without(tiny_model, folder, hashed):
    constants.HF_ASSETS_CACHE.write_text("a file is in the way")
    assert weights_digest(folder) == weights_digest(tiny_model)


def test_a_download_is_not_read_unless_it_has_been_written_through_its_link(folder, hashed):
    path = folder / "model.safetensors"
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    (folder / "blobs").mkdir()
    path.rename(folder / "blobs" / sha256)
    path.symlink_to(f"blobs/{sha256}")
    downloaded = weights_digest(folder)
    assert (downloaded, hashed) == (digests.combine({path.name: sha256}), [])
    flip_a_bit(path, -1)
    os.utime(path, ns=(0, path.lstat().st_mtime_ns + 1))
    assert weights_digest(folder) != downloaded


def test_weights_that_change_during_a_load_are_refused(folder):
    digest = WeightsDigest(folder)
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b"more")
    with pytest.raises(BatonError, match="changed while they were being read"):
        digest.result()


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (['{"rms_norm_eps": 0.5}'], "rms_norm_eps is 0.5, not "),
        (['{"extra": {"factor": 2}}'], "extra.factor is 2, not unset"),
        (["{}", Quantization.FP8], 'quantization is "fp8", not unset'),
    ],
)
def test_the_config_counts_as_the_flags_leave_it(tiny_model, options, difference):
    plain, changed = (
        Checkpoint("same", checkpoint_settings(ModelConfig.read(tiny_model, *given)))
        for given in ([], options)
    )
    assert not changed.matches(plain, WeightsInfo())
    assert changed.difference(plain, WeightsInfo()).startswith(difference)


def test_a_router_without_the_weights_finds_their_digest_on_the_hub(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    whole = hub.fetch_metadata(model, None)
    hub.fetch_weights(model, whole)
    bare = tmp_path / "snapshots" / whole.name
    shutil.copytree(whole, bare, ignore=shutil.ignore_patterns("*.safetensors"))
    with (whole / "model.safetensors").open("rb") as file:
        digest = digests.combine(
            {"model.safetensors": hashlib.file_digest(file, "sha256").hexdigest()}
        )
    assert find_checkpoint(model, ModelConfig.read(bare)).weights_digest == digest


def test_a_router_that_sees_no_weights_has_no_checkpoint_of_its_own(folder):
    (folder / "model.safetensors").unlink()
    assert find_checkpoint(str(folder), ModelConfig.read(folder)) is None
