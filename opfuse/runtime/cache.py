"""A disk cache that many processes can share. A damaged or unwritable one costs time, never a result."""

import hashlib
import math
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

from opfuse.support.errors import OpfuseError
from opfuse.support.files import TEMPORARY_NAME, replace_file

_DIGEST_BYTES = 32
_DEFAULT_MEGABYTES = 1024
_OURS = re.compile(rf"[0-9a-f]{{64}}|{TEMPORARY_NAME}")  # the folder may hold the user's files too
_STALE_SECONDS = 3600  # an older temporary file was left by a process that was killed
_TRIMS_PER_LIMIT = 256
_untrimmed: dict[Path, float] = {}  # the bytes that this process has written to each folder since its last trim


def directory() -> Path:
    if chosen := os.environ.get("OPFUSE_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "opfuse"


def _path(key: str) -> Path:
    return directory() / hashlib.sha256(key.encode()).hexdigest()


def read(key: str) -> bytes | None:
    """Returns the entry's contents, or None if it is missing or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(_path(key))  # the least recently used entries are evicted first
    digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return contents if hashlib.sha256(contents).digest() == digest else None


def write(key: str, contents: bytes) -> None:
    with suppress(OSError):
        (folder := directory()).mkdir(parents=True, exist_ok=True)
        replace_file(str(_path(key)), hashlib.sha256(contents).digest() + contents)
        _untrimmed[folder] = _untrimmed.get(folder, math.inf) + len(contents)
        if _untrimmed[folder] >= _limit() // _TRIMS_PER_LIMIT:  # a trim reads the whole folder
            _untrimmed[folder] = 0
            _trim()


def _limit() -> int:
    given = os.environ.get("OPFUSE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d{1,12}", given, re.ASCII):
        raise OpfuseError(f"expected OPFUSE_CACHE_MB to be a whole number, got '{given}'")
    return int(given) << 20


def _trim() -> None:
    """Evicts entries until the cache fits its limit. Other processes may be removing the same files."""
    entries, room = [], _limit()
    for entry in os.scandir(directory()):
        with suppress(OSError):
            if _OURS.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for used, size, path in sorted(entries, reverse=True):
        is_temporary = path.endswith(".part")
        room -= 0 if is_temporary else size
        if time.time() - used > _STALE_SECONDS if is_temporary else room < 0:
            with suppress(OSError):
                os.unlink(path)
