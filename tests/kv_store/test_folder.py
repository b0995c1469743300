"""The folder backend: its size limit, what it deletes, and what a kill or a fault leaves."""

import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from baton.core.errors import BatonError
from baton.core.kv_store import FORMAT_NAME
from baton.kv_store import folder as folder_module
from baton.kv_store.check import check_location
from baton.kv_store.folder import FolderBackend

MODEL, OTHER_MODEL = "a" * 16, "b" * 16
SIZE = 4096


def name_of(number):
    return f"{sha256(str(number).encode()).hexdigest()}.0-2"


def body_of(name):
    return name[:64].encode() * (SIZE // 64)


def write(backend, numbers):
    names = list(map(name_of, numbers))
    return backend.write(names, [memoryview(body_of(name)) for name in names])


def present(backend, numbers):
    return [number for number in numbers if backend.contains([name_of(number)])[0]]


def entry_files(folder):
    return [path for path in folder.glob(f"{FORMAT_NAME}/*/*/*") if path.is_file()]


def assert_sound(folder, limit_bytes):
    sizes = {path: path.stat().st_size for path in entry_files(folder)}
    assert sum(sizes.values()) <= limit_bytes
    assert all(path.read_bytes() == body_of(path.name) for path in sizes if path.suffix != ".tmp")


def test_the_least_recently_used_entries_of_any_model_make_room(tmp_path):
    ours, theirs = (FolderBackend(str(tmp_path), m, 10 * SIZE) for m in (MODEL, OTHER_MODEL))
    write(theirs, range(5))
    write(ours, range(5, 10))
    for number in range(10):
        [path] = tmp_path.glob(f"**/{name_of(number)}")
        os.utime(path, (number, number))
    assert theirs.touch([name_of(0), name_of(99)]) == [True, False]
    assert write(ours, [10, 11]) == [True, True]
    assert present(theirs, range(5)) == [0, 4]
    assert present(ours, range(5, 12)) == list(range(5, 12))


def test_of_a_batch_above_the_limit_the_first_entries_are_kept(tmp_path):
    backend = FolderBackend(str(tmp_path), MODEL, 3 * SIZE)
    assert write(backend, range(5)) == [True] * 3 + [False] * 2
    assert present(backend, range(5)) == [0, 1, 2]
    with pytest.raises(OSError, match="larger than --kv-store-size"):
        write(FolderBackend(str(tmp_path), MODEL, SIZE - 1), [9])


def test_the_limit_holds_for_writers_that_run_at_once(tmp_path):
    def fill(first):
        backend = FolderBackend(str(tmp_path), (MODEL, OTHER_MODEL)[first % 2], 40 * SIZE)
        for number in range(first * 100, first * 100 + 60, 3):
            write(backend, range(number, number + 3))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert_sound(tmp_path, 40 * SIZE)
    assert len(entry_files(tmp_path)) > 20


def test_a_kill_at_any_line_of_a_write_leaves_a_sound_store_that_goes_on(tmp_path):
    """What is on the disk before a line runs is what a kill at that line would leave."""
    live, limit_bytes, states = tmp_path / "live", 4 * SIZE, []

    def snapshot(frame, *_):
        if frame.f_code.co_filename != folder_module.__file__:
            return None
        state = {path: path.is_file() and path.read_bytes() for path in live.rglob("*")}
        if state and state not in states:
            states.append(state)
            shutil.copytree(live, tmp_path / str(len(states)))
        return snapshot

    backend, tracer = FolderBackend(str(live), MODEL, limit_bytes), sys.gettrace()
    sys.settrace(snapshot)
    try:
        write(backend, range(3))
        write(backend, range(3, 5))  # which evicts
    finally:
        sys.settrace(tracer)

    assert len(states) > 25
    for number in range(1, len(states) + 1):
        assert_sound(left := tmp_path / str(number), limit_bytes)
        successor = FolderBackend(str(left), MODEL, limit_bytes)
        for entry in range(10, 15):
            assert write(successor, [entry]) == [True]
            assert_sound(left, limit_bytes)


@pytest.mark.parametrize("record", [None, b"", b"x" * 7, b"\xff" * 16, bytes(16)])
def test_a_lost_or_damaged_record_of_the_usage_is_made_again(tmp_path, record):
    backend, usage = FolderBackend(str(tmp_path), MODEL, 4 * SIZE), tmp_path / FORMAT_NAME / "usage"
    write(backend, range(4))
    usage.unlink() if record is None else usage.write_bytes(record)
    assert write(backend, [4, 5]) == [True, True]
    assert_sound(tmp_path, 4 * SIZE)


def test_evicting_and_clearing_delete_nothing_of_anyone_else(tmp_path):
    ours, theirs = (FolderBackend(str(tmp_path), m, 6 * SIZE) for m in (MODEL, OTHER_MODEL))
    write(ours, [0])
    [entry] = entry_files(tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (entry.parent.parent / "0f").symlink_to(elsewhere)
    foreign = [
        *(folder / "notes.txt" for folder in (tmp_path, *list(entry.parents)[:3])),
        entry.with_name(f"{entry.name}.bak"),
        tmp_path / entry.name,
        elsewhere / entry.name,
    ]
    for path in foreign:
        path.write_bytes(bytes(10 * SIZE))
        os.utime(path, (0, 0))
    for number in range(1, 12):
        write(ours, [number])
    write(theirs, [50])
    ours.clear()
    assert all(path.exists() for path in foreign)
    assert (present(ours, range(1, 12)), present(theirs, [50])) == ([], [50])


def test_a_link_in_place_of_the_temporary_folder_is_not_followed_to_delete(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (foreign := scratch / f"{'0' * 32}.tmp").touch()
    (folder := tmp_path / FORMAT_NAME / MODEL).mkdir(parents=True)
    (folder / "tmp").symlink_to(scratch)
    backend = FolderBackend(str(tmp_path), MODEL, 2 * SIZE)
    for number in range(4):
        write(backend, [number])
    backend.clear()
    assert list(scratch.iterdir()) == [foreign]


def test_a_store_that_was_copied_with_another_mode_is_made_private(tmp_path):
    (root := tmp_path / FORMAT_NAME).mkdir()
    root.chmod(0o777)
    tmp_path.chmod(0o755)
    check_location(str(tmp_path), SIZE)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, tmp_path)] == [0o700, 0o755]


def test_a_size_above_the_disks_room_is_warned_of(tmp_path, caplog):
    check_location(str(tmp_path), SIZE)
    assert not caplog.text
    check_location(str(tmp_path), 2 * shutil.disk_usage(tmp_path).total)
    assert "the store will fill it" in caplog.text


def test_all_that_it_makes_is_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        write(FolderBackend(str(store := tmp_path / "store"), MODEL, 4 * SIZE), [0])
    finally:
        os.umask(umask)
    modes = {stat.filemode(path.stat().st_mode) for path in (store, *store.rglob("*"))}
    assert modes == {"drwx------", "-rw-------"}


def test_a_vanished_folder_is_a_miss_and_is_made_again(tmp_path):
    backend = FolderBackend(str(store := tmp_path / "store"), MODEL, 4 * SIZE)
    write(backend, [0])
    shutil.rmtree(store)
    backend.clear()
    assert list(backend.read([name_of(0)], [memoryview(bytearray(SIZE))])) == [None]
    assert write(backend, [0]) == [True]


def test_a_write_that_the_disk_refuses_leaves_no_file(tmp_path):
    resource, backend = (
        pytest.importorskip("resource"),
        FolderBackend(str(tmp_path), MODEL, 1 << 20),
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE - 1, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write(backend, range(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not entry_files(tmp_path)


def test_a_path_that_cannot_be_a_folder_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BatonError, match=r"cannot write to --kv-store .*file.*give a folder"):
        check_location(str(tmp_path / "file"), SIZE)


@pytest.mark.skipif(os.getuid(), reason="only root can give a folder away")
def test_a_store_that_another_user_owns_is_refused(tmp_path):
    (tmp_path / FORMAT_NAME).mkdir()
    os.chown(tmp_path / FORMAT_NAME, 12345, 12345)
    with pytest.raises(BatonError, match="belongs to another user"):
        check_location(str(tmp_path), SIZE)
