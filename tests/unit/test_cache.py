"""The kernel cache: shared, damaged, interrupted and full."""

import os
import signal
import subprocess
import sys

import pytest

import opfuse
from opfuse.backends.cuda.driver import nvrtc
from opfuse.runtime import cache

SOURCE = 'extern "C" __global__ void one(int* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_damaged_or_unwritable_cache_is_only_a_miss(folder, monkeypatch):
    cache.write("key", b"contents")
    assert cache.read("key") == b"contents"
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.read("key") is None
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(entry / "under a file"))
    cache.write("key", b"contents")
    assert cache.read("key") is None


def test_a_kill_in_the_middle_of_a_write_leaves_the_old_entry(folder):
    cache.write("key", b"old")
    script = """
import resource, signal
from opfuse.runtime import cache
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system then kills a process that writes past its limit
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.write("key", bytes(100_000))
"""
    assert subprocess.run([sys.executable, "-B", "-c", script]).returncode == -signal.SIGXFSZ
    (draft,) = folder.glob("*.part")
    assert draft.stat().st_size == 1000 and cache.read("key") == b"old"
    os.utime(draft, (0, 0))
    cache.write("key", b"new")
    assert cache.read("key") == b"new" and not draft.exists()


def test_past_its_limit_it_drops_what_was_used_longest_ago_and_nothing_of_the_users(folder, monkeypatch):
    monkeypatch.setenv("OPFUSE_CACHE_MB", "1")
    (notes := folder / "notes.part").write_bytes(bytes(2 << 20))
    for age, key in enumerate("abc"):
        cache.write(key, bytes(300_000))
        for path in (cache._path(key), notes):
            os.utime(path, (age, age))
    assert cache.read("a")
    cache.write("d", bytes(300_000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"] and notes.exists()
    monkeypatch.setenv("OPFUSE_CACHE_MB", "1 GB")
    with pytest.raises(opfuse.OpfuseError, match="OPFUSE_CACHE_MB to be a whole number"):
        cache.write("e", b"")


def test_the_key_covers_the_source_the_options_the_target_and_the_compiler(folder, monkeypatch):
    binding = pytest.importorskip("cupy", reason="needs the cuda12 or cuda13 extra").cuda.nvrtc

    def entries_after(source=SOURCE, architecture="sm_80"):
        nvrtc.compile_source(source, architecture)
        return len(list(folder.iterdir()))

    assert [entries_after(), entries_after(), entries_after(SOURCE + ";"), entries_after(architecture="sm_90a")] == [
        1,
        1,
        2,
        3,
    ]
    monkeypatch.setenv("OPFUSE_NVRTC_OPTIONS", "-lineinfo")
    assert entries_after() == 4
    major, minor = binding.getVersion()
    monkeypatch.setattr(binding, "getVersion", lambda: (major, minor + 1))
    assert entries_after() == 5
