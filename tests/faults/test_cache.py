"""The disk cache under damage, hostile files, crowding and full disks."""

import hashlib
import importlib.util
import os
import pickle
import random
import resource
import shutil
import stat
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from eager_iree import EagerModeIREELinalgOnTensorsBackend, reset_stats, stats, unwrap, wrap
from eager_iree.compiler.cache import DiskCache, Entry, disk_cache

from ..support import run_python
from .support import call_source, isolated, wait_until

X = torch.tensor([1.5, -2.0, 3.0])
NOBODY = 65534


def check(*functions):
    """A new backend holds no kernels in memory, so it asks the disk cache."""
    x = wrap(X, EagerModeIREELinalgOnTensorsBackend("cpu"))
    reset_stats()
    torch.testing.assert_close(unwrap([function(x) for function in functions]), [function(X) for function in functions])
    return stats()


def corrupt(good, other, dice):
    place, damaged = dice.randrange(len(good)), bytearray(good)
    damaged[place] ^= 1 << dice.randrange(8)
    hole = good[:place] + b"\xa5" * 64 + good[place + 64 :]
    return dice.choice([damaged] * 3 + [good[:place], good[:-1], good + b"\0", hole, dice.randbytes(place), other])


@isolated
def test_damaged_entries_are_misses(tmp_path):
    check(torch.abs)
    (foreign,) = (tmp_path / "cache").iterdir()
    assert check(torch.neg).compiles == check(torch.neg).disk_hits == 1
    (path,) = set((tmp_path / "cache").iterdir()) - {foreign}
    good, dice = path.read_bytes(), random.Random(0)
    for round in range(200):
        path.write_bytes(corrupt(good, foreign.read_bytes(), dice))
        assert disk_cache().read(path.stem) is None
        if round % 20 == 0:  # A miss is compiled again, and repaired.
            assert check(torch.neg).compiles == check(torch.neg).disk_hits == 1


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_only_private_regular_files_are_read_and_none_is_unpickled(tmp_path):
    cache = DiskCache(tmp_path / "new" / "cache", 1 << 20)
    cache.write("k", Entry(["k"], b"code"))
    (path,) = cache.directory.iterdir()
    assert cache.read("k").module == b"code"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache.directory, path)] == [0o700, 0o600]
    good, payload = path.read_bytes(), pickle.dumps(Bomb(str(tmp_path / "exploded")))

    path.chmod(0o666)
    assert cache.read("k") is None
    path.chmod(0o600)
    path.rename(tmp_path / "elsewhere")
    for make in (lambda: path.symlink_to(tmp_path / "elsewhere"), lambda: os.mkfifo(path, 0o600)):
        make()
        assert cache.read("k") is None
        path.unlink()
    path.touch(0o600)
    for content in (payload, good[: good.index(b"\n") + 1] + hashlib.sha256(payload).digest() + payload):
        path.write_bytes(content)
        assert cache.read("k") is None
    assert not (tmp_path / "exploded").exists()


def test_the_size_is_bounded_least_recently_used_first(tmp_path):
    cache = DiskCache(tmp_path, limit=100_000)
    (tmp_path / "notes.txt").write_text("not ours")
    (tmp_path / "crashed.partial").touch()
    os.utime(tmp_path / "crashed.partial", (0, 0))
    for number in range(40):
        batch = Entry([f"a{number}", f"b{number}"], bytes(9000))
        for symbol in batch.symbols:
            cache.write(symbol, batch)
        os.utime(tmp_path / f"a{number}.kernel", (number, number))  # File times are too coarse for this loop.
        assert cache.read("b0") is not None and cache.info().nbytes <= cache.limit
    kept = [number for number in range(40) if cache.read(f"a{number}")]
    assert kept == [0, *range(41 - len(kept), 40)] and len(kept) >= 9
    assert cache.info().kernels == 2 * len(kept) == cache.clear()
    assert os.listdir(tmp_path) == ["notes.txt"] and "kernels    0" in str(cache.info())


def runs_from_memory(directory, reason):
    os.environ["EAGER_IREE_CACHE_DIR"] = str(directory)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert check(torch.neg).compiles == 1
        assert check(torch.abs, torch.abs).compiles == 1
    assert len(caught) == 1 and reason in str(caught[0].message), [str(warning.message) for warning in caught]


@isolated
def test_an_unusable_directory_warns_once(tmp_path):
    check(torch.neg)
    entries = sorted((tmp_path / "cache").iterdir())
    (tmp_path / "cache").chmod(0o777)
    runs_from_memory(tmp_path / "cache", "other users can write")
    assert sorted((tmp_path / "cache").iterdir()) == entries
    runs_from_memory(entries[0] / "missing", "Not a directory")

    # The worker has started already, so only this process meets the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    runs_from_memory(tmp_path / "full", "File too large")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path / "full")

    os.environ["EAGER_IREE_CACHE_DIR"] = str(tmp_path / "removed")
    check(torch.neg)
    shutil.rmtree(tmp_path / "removed")
    assert check(torch.neg).compiles == check(torch.neg).disk_hits == 1

    with tempfile.TemporaryDirectory() as read_only:
        user = os.geteuid()
        if user == 0:  # Root can write anywhere.
            os.chown(read_only, NOBODY, NOBODY)
            runs_from_memory(read_only, "another user owns it")
            os.environ["EAGER_IREE_CACHE_MB"] = "5"  # Another cache, which has not warned yet.
            os.seteuid(NOBODY)
        os.chmod(read_only, 0o500)
        runs_from_memory(read_only, "Permission denied")
        os.seteuid(user)


FUNCTIONS = [torch.neg, torch.abs, torch.floor, torch.exp, torch.sum, torch.relu, lambda x: x @ x]


def fill_together(directory):
    Path(directory, f"ready {os.getpid()}").touch()
    wait_until(lambda: len(list(directory.glob("ready *"))) == 4)
    check(*random.sample(FUNCTIONS, len(FUNCTIONS)))
    for _ in range(20):  # While the others are still replacing these entries.
        assert check(*FUNCTIONS).compiles == 0


def test_four_processes_fill_one_cache(tmp_path):
    """Its path, the linker's, and that of the linker's temporary files have spaces and quotes."""
    odd = tmp_path / 'it\'s a "cache" $HOME'
    odd.mkdir(0o700)
    (odd / "iree").symlink_to(Path(importlib.util.find_spec("iree.compiler").origin).parents[1])
    source, environment = call_source(fill_together, tmp_path), {"EAGER_IREE_CACHE_DIR": odd / "cache", "TMPDIR": odd}
    source = f"import sys; sys.path.insert(0, {str(odd)!r}); {source}"
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(lambda _: run_python(source, env=environment | {"EAGER_IREE_STRICT": 1}, timeout=900), range(4))
        )
    cache = DiskCache(odd / "cache", 1 << 30)
    entries = list(cache.directory.iterdir())
    assert len(entries) >= len(FUNCTIONS) and all(cache.read(path.stem).module for path in entries)
