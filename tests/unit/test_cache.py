"""The kernel cache: shared, damaged, interrupted and full."""

import os
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

import opfuse
from opfuse.backends.cuda.driver import nvrtc
from opfuse.backends.cuda.driver.host_arguments import UPLOAD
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


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_entries_and_their_folder_follow_the_umask(folder, monkeypatch, umask):
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(folder / "new"))
    before = os.umask(umask)
    try:
        cache.write("key", b"contents")
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in (cache.directory(), cache._path("key"))]
    assert modes == [0o777 & ~umask, 0o666 & ~umask]


def test_an_interrupt_cancels_the_builds_that_have_not_started(monkeypatch):
    started, may_finish, submitted = [], threading.Event(), []

    def interrupt(builds):
        submitted.extend(builds)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    monkeypatch.setattr(nvrtc, "load_nvrtc", lambda: None)
    monkeypatch.setattr(nvrtc, "assemble", str)
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, _: started.append(source) or may_finish.wait(10))
    monkeypatch.setattr(nvrtc, "_show_progress", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nvrtc.compile_variants(range(5), "sm_80")
    assert all(build.cancelled() for build in submitted[1:]) and len(started) <= 1
    may_finish.set()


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
    cache._untrimmed.clear()  # as in a later process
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
    assert nvrtc.nvrtc_version() == (major, minor)
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (major, minor + 1))
    assert entries_after() == 5


def test_a_kernel_that_is_being_built_in_the_background_is_built_once(folder, monkeypatch):
    pytest.importorskip("cupy", reason="needs the cuda12 or cuda13 extra")
    may_finish, binary = threading.Event(), nvrtc.Binary(b"code", "")
    monkeypatch.setattr(nvrtc, "compile_source", build := Mock(side_effect=lambda *_: may_finish.wait(60) and binary))
    monkeypatch.setattr(nvrtc, "_show_progress", lambda _: may_finish.set())
    nvrtc.start_compiling([UPLOAD], "sm_80")
    assert nvrtc.compile_variants([UPLOAD], "sm_80") == {UPLOAD: binary} and build.call_count == 1
